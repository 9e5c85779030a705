from .dataset import Dataset
from .files import DataFile, load_data, load_unlabelled
from .images import scattering_features
from .spheres import sample_spheres, swap_spheres

__all__ = [
    "DataFile",
    "Dataset",
    "load_data",
    "load_unlabelled",
    "sample_spheres",
    "scattering_features",
    "swap_spheres",
]
