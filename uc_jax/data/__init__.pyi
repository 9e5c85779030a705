from .dataset import Dataset
from .files import DataFile, load_data, load_unlabelled
from .image_format import ImageFormat
from .images import scattering_features
from .raw import Images, Texts
from .spheres import sample_spheres, swap_spheres

__all__ = [
    "DataFile",
    "Dataset",
    "ImageFormat",
    "Images",
    "Texts",
    "load_data",
    "load_unlabelled",
    "sample_spheres",
    "scattering_features",
    "swap_spheres",
]
