"""Decodes one image to 8-bit grey or RGB, upright."""

import contextlib
import io
import struct
from pathlib import Path
from typing import Any

import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._extras import require

# Pillow's own limit, past which it suspects a decompression bomb.
MAX_PIXELS = 89_478_485
# Only these decoders are tried. Others are obscure, and that of EPS runs Ghostscript.
_DECODERS = "JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "JPEG2000", "AVIF"
_READABLE = "jpg jpeg jpe jfif mpo png apng bmp gif webp tif tiff ppm pgm pbm pnm jp2 j2k avif"
_UNREADABLE = "heic heif jxl svg eps psd tga exr hdr dcm dng cr2 cr3 nef arw orf raf rw2"
_ENDINGS = {f".{ending}" for ending in f"{_READABLE} {_UNREADABLE}".split()}


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "reading images")


def is_image_name(name: str | Path) -> bool:
    """Whether the ending is an image's, even one that cannot be decoded."""
    return "." + str(name).rpartition(".")[2].lower() in _ENDINGS


def is_image_file(path: Path) -> bool:
    """Whether the ending says so, or else the first bytes do."""
    if is_image_name(path):
        return True
    try:
        with _opened(path):
            return True
    except Exception:
        return False


def decoded(name: str, source: Any) -> Any:
    """A PIL image of mode L or RGB, from a path, a file's bytes, an array or a PIL image.

    It is turned as its EXIF data says. An animation gives its first frame, an alpha channel is
    dropped, and 16-bit values keep their high byte. `name` is what error messages call it.
    """
    pil = pillow()
    try:
        if isinstance(source, np.ndarray):
            return _as_8_bits(name, pil.fromarray(_as_pixels(name, source)))
        if isinstance(source, pil.Image):
            return _as_8_bits(name, _upright(source.copy()))
        with _opened(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            size, advice = image.width * image.height, ": scale it down"
            _checks.at_most(f"the number of pixels in {name}", size, MAX_PIXELS, advice)
            return _as_8_bits(name, _upright(image))
    except (InputError, MemoryError):
        raise
    except (pil.DecompressionBombError, pil.DecompressionBombWarning) as error:
        raise InputError(f"{name} has over {MAX_PIXELS:,} pixels: scale it down") from error
    except pil.UnidentifiedImageError as error:
        raise InputError(
            f"{name} is damaged, or in none of the formats {', '.join(_DECODERS)}: convert it, or "
            "remove it"
        ) from error
    except Exception as error:
        raise InputError(
            f"{name} cannot be read as an image ({_checks.first_line(error)}): mend or remove it"
        ) from error


def _opened(file: Any) -> Any:
    (pil := pillow()).init()
    return pil.open(file, formats=[x for x in _DECODERS if x in pil.OPEN])


def _upright(image: Any) -> Any:
    image.load()
    # Damaged EXIF data is common, and leaves the pixels usable.
    with contextlib.suppress(OSError, SyntaxError, TypeError, ValueError, Warning, struct.error):
        pillow("ImageOps").exif_transpose(image, in_place=True)
    image.info.pop("exif", None)
    return image


def _as_8_bits(name: str, image: Any) -> Any:
    if image.mode[0] in "IF":
        # Pillow's conversion would clip these at 255.
        values = np.asarray(image)
        values = values if image.mode == "F" else values >> 8
        return pillow().fromarray(_as_bytes(name, values))
    if image.mode[0] == "P":
        image = image.convert("RGBA")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _as_pixels(name: str, values: np.ndarray) -> np.ndarray:
    if values.ndim == 3 and values.shape[2] > 4:
        values = np.moveaxis(values, 0, 2)
    return _as_bytes(name, values[..., 0] if values.shape[2:] == (1,) else values)


def _as_bytes(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    top = 255 if values.dtype.kind in "iu" else 1
    if not 0 <= (low := values.min()) <= (high := values.max()) <= top:
        raise InputError(
            f"{name} has values from {low} to {high}: give pixels as whole numbers from 0 to 255 "
            "in an integer type, or as floats in [0, 1]"
        )
    return np.rint(values.astype(np.float32) * (255 // top)).astype(np.uint8)
