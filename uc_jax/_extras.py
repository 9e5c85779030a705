"""Imports an optional dependency, or says how to install it."""

import importlib
from typing import Any

from uc_jax._checks import InputError, first_line

# What pip is asked for, where that is not the module's own name.
_PACKAGES = {
    "PIL": "pillow",
    "huggingface_hub": "torch transformers",
    "onnx": "onnx onnxruntime",
    "onnxruntime": "onnx onnxruntime",
    "peft": "torch transformers peft",
    "transformers": "torch transformers",
}


def require(module: str, purpose: str) -> Any:
    """The module, such as `PIL.Image`. A refusal starts with `purpose`: "reading images"."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        is_absent = (error.name or "").partition(".")[0] == package
        fault = "" if is_absent else f", which fails to load ({first_line(error)})"
        raise InputError(
            f"{purpose} needs {package}{fault}: pip install {_PACKAGES.get(package, package)}"
        ) from error
