"""Finds the build of the two `kernel.c` files that this processor can run, if there is one."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

from uc_jax import _checks

# The fastest comes first.
INSTRUCTION_SETS = ("avx512", "avx2")
SWITCH = "UC_JAX_KERNEL"


def instruction_set() -> str:
    """That of the kernel in use, or `none` if it was not built, cannot run or is turned off."""
    choices = "auto", "none", *INSTRUCTION_SETS
    wanted = _checks.one_of(SWITCH, os.environ.get(SWITCH) or "auto", choices)
    return next((x for x in INSTRUCTION_SETS if wanted in ("auto", x) and library(x)), "none")


@functools.cache
def library(name: str) -> Any:
    path = Path(__file__).with_name(f"_kernel_{name}.abi3.so")
    return found if path.exists() and (found := ctypes.CDLL(str(path))).is_supported() else None
