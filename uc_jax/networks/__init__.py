"""Models as functions: a ReLU MLP, margins and losses, and the modules of other frameworks."""

from uc_jax.networks.frameworks import from_module
from uc_jax.networks.importing import from_onnx, from_torch
from uc_jax.networks.layers import ordered_kernels
from uc_jax.networks.linen import inference_fn
from uc_jax.networks.logits import margin, sigmoid_loss, softmax_loss, squared_loss
from uc_jax.networks.mlp import MLP
from uc_jax.networks.plain import plain_mlp

__all__ = [
    "MLP",
    "from_module",
    "from_onnx",
    "from_torch",
    "inference_fn",
    "margin",
    "ordered_kernels",
    "plain_mlp",
    "sigmoid_loss",
    "softmax_loss",
    "squared_loss",
]
