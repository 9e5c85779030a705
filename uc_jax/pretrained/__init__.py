"""Hugging Face models: loading them, their tokenizers and processors, and frozen features.

PyTorch and transformers are imported only once a model has to run.
"""

from uc_jax.pretrained.backbone import Backbone, leave_gpu_memory
from uc_jax.pretrained.descriptions import describe_encoder, encoder_from
from uc_jax.pretrained.model import HubModel, is_hub_model, load, of
from uc_jax.pretrained.preprocessing import HubOptions, Preprocessor
from uc_jax.pretrained.source import is_hub_name

__all__ = [
    "Backbone",
    "HubModel",
    "HubOptions",
    "Preprocessor",
    "describe_encoder",
    "encoder_from",
    "is_hub_model",
    "is_hub_name",
    "leave_gpu_memory",
    "load",
    "of",
]
