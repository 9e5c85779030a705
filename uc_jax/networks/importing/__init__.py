"""Turns PyTorch modules and ONNX files into JAX functions.

Each importer turns its source into a `program.Translation` of JAX operations. `checking` compares
that with the source's own outputs. Neither framework is imported until it is needed.
"""

from uc_jax.networks.importing.onnx_file import from_onnx
from uc_jax.networks.importing.torch_export import from_torch
from uc_jax.networks.importing.torch_module import is_torch_module
from uc_jax.networks.importing.torch_state import load_state

__all__ = ["from_onnx", "from_torch", "is_torch_module", "load_state"]
