"""The former home of `runs.user_code`."""

from uc_jax.runs.user_code import import_measures, import_model, import_named, is_linen

__all__ = ["import_measures", "import_model", "import_named", "is_linen"]
