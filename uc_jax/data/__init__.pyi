from .dataset import Dataset
from .files import DataFile, load_data
from .images import scattering_features
from .spheres import sample_spheres, swap_spheres
from .unlabelled import load_unlabelled

__all__ = [
    "DataFile",
    "Dataset",
    "load_data",
    "load_unlabelled",
    "sample_spheres",
    "scattering_features",
    "swap_spheres",
]
