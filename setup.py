"""Builds the optional CPU kernel. All other packaging is in setup.cfg."""

import platform

from setuptools import Extension, setup

INSTRUCTION_SETS = {"avx512": ["-mavx512f"], "avx2": ["-mavx2"]}
FLAGS = ["-O3", "-mfma", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp-simd"]
BUILDS = platform.machine() == "x86_64"

setup(
    ext_modules=[
        Extension(
            f"uc_jax._kernel_{name}",
            ["uc_jax/surrogate/kernel.c", "uc_jax/training/kernel.c"],
            extra_compile_args=[*FLAGS, *flags],
            libraries=["m"],
            # Without a C compiler the install goes on, and XLA does the kernel's work.
            optional=True,
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
        if BUILDS
    ],
    # The kernel calls nothing of Python's, so one wheel serves every version.
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
