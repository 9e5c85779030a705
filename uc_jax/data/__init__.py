"""Data sets: loading a user's files, the synthetic spheres task, and fixed image features."""

from uc_jax.data.dataset import Dataset
from uc_jax.data.files import DataFile, load_data
from uc_jax.data.images import scattering_features
from uc_jax.data.spheres import sample_spheres, swap_spheres
from uc_jax.data.unlabelled import load_unlabelled

__all__ = [
    "DataFile",
    "Dataset",
    "load_data",
    "load_unlabelled",
    "sample_spheres",
    "scattering_features",
    "swap_spheres",
]
