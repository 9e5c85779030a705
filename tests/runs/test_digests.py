import functools
import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from uc_jax.runs.digests import digest, program_digest

X = np.ones(3, np.float32)
CODE = """
import dataclasses, functools, jax, numpy as np
SCALE, TABLE, NAMES = 2.0, np.arange(3, dtype="f4"), {"a", "b", "c"}

@jax.jit
def inner(x):
    return jax.nn.relu(x) * SCALE

def traced(x):
    return inner(x) + TABLE + jax.random.normal(jax.random.key(0), (3,))

@dataclasses.dataclass
class Power:
    degree: int
    def of(self, x):
        return abs(x) ** self.degree

def on_host(x, power=Power(3)):
    return sum(power.of(z) for z in inner(x)) + TABLE[1] + len(NAMES)
"""


def digests(code):
    exec(code, names := {"__name__": "__main__"})
    return program_digest(names["traced"], X), digest(names["on_host"])


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("2.0", "2.5", [True, True]),
        ("arange(3,", "ones(3,", [True, True]),
        ("relu", "gelu", [True, True]),
        ("key(0)", "key(1)", [True, False]),
        ("Power(3)", "Power(4)", [False, True]),
        ("abs(x) **", "abs(x) *", [False, True]),
        ('"c"', '"d"', [False, True]),
        ("\ndef ", "\n# Moved down.\n\ndef ", [False, False]),
    ],
)
def test_an_edit_is_seen_wherever_the_function_reaches_it(old, new, changed):
    assert [
        a != b for a, b in zip(digests(CODE), digests(CODE.replace(old, new)), strict=True)
    ] == changed


def test_a_program_has_no_names_and_is_traced_as_it_is_now():
    assert digests(CODE)[0] == digests(CODE.replace("inner", "other").replace("SCALE", "S"))[0]
    scale = [1.0]
    scaled = jax.jit(lambda x: x * scale[0])
    before, scale[0] = program_digest(scaled, X), 2.0
    assert program_digest(scaled, X) != before


def test_closures_partials_and_cycles():
    def make(factor):
        def recursive(n):
            return factor if n == 0 else recursive(n - 1)

        return recursive

    assert digest(make(1)) == digest(make(1)) != digest(make(2))
    assert (
        len({digest(functools.partial(f, axis=k)) for f in (np.sum, jnp.sum) for k in (0, 1)}) == 4
    )


def test_what_cannot_be_read_never_passes_for_unchanged():
    lock = threading.Lock()
    assert digest(lock) != digest(lock)


@pytest.mark.whole
def test_another_process_finds_the_same_digests():
    script = f"""{CODE}
from uc_jax.runs.digests import digest, program_digest
print(program_digest(traced, np.ones(3, "f4")), digest(on_host))"""
    found = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": x}
        )
        for x in "12"
    }
    assert len(found) == 1
