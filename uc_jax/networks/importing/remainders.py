"""Computes a hash such as `(a * 1000003 + b) % 97` exactly, though JAX's integers have 32 bits.

Each sum and product under the remainder is taken modulo the same number, so none overflows.
"""

import functools
from typing import Any

import numpy as np

from uc_jax.networks.importing.operations import Array, cast
from uc_jax.networks.importing.program import Call, Translation, Variable, needed


def hashes_integers(program: Translation) -> bool:
    """Whether it takes integers, and some remainder."""
    kinds = {node.operation for node in program.nodes}
    takes_integers = any(np.dtype(spec.dtype).kind in "iu" for spec in program.inputs)
    return takes_integers and not kinds.isdisjoint({"mod", "remainder"})


def with_exact_remainders(program: Translation) -> Translation:
    """Rewrites each remainder of a sum or a product of 64-bit integers by a constant."""
    makers = {name: node for node in program.nodes for name in node.writes}
    nodes, made = [], set[str]()

    def residue(x: Any, modulus: int, like: Call) -> Variable:
        name = f"{x} modulo {modulus}"
        if name not in made:
            maker = makers.get(x.name) if isinstance(x, Variable) else None
            if maker and _name(maker) in _STEPS:
                function = functools.partial(_STEPS[_name(maker)], modulus)
                args = [residue(part, modulus, like) for part in maker.args]
            else:
                function, args = functools.partial(_reduce, modulus), [x]
            made.add(name)
            nodes.append(Call(like.kind, like.scope, function, args, {}, name))
        return Variable(name)

    for node in program.nodes:
        if _name(node) in ("mod", "remainder"):
            x, by = node.args
            by = np.asarray(program.constants.get(by.name, 0) if isinstance(by, Variable) else by)
            maker = makers.get(x.name) if isinstance(x, Variable) else None
            fits = by.shape == () and by.dtype == np.int64 and 1 < by < 2**31
            if fits and maker and _name(maker) in _STEPS:
                args = [residue(x, int(by), node), np.int64]
                node = node._replace(function=cast, args=args, options={})
        nodes.append(node)
    return program._replace(nodes=needed(nodes, program.output)) if made else program


def _name(node: Call) -> str:
    """The operation, in either framework, if it has two operands, no option and no other type."""
    is_long = node.dtype is None or node.dtype == np.int64
    is_plain = len(node.args) == 2 and node.options in ({}, {"fmod": 0})
    return node.operation if is_long and is_plain else ""


def _reduce(modulus: int, x: Array) -> Array:
    return cast(cast(x, np.int64) % modulus, np.uint32)


def _product(modulus: int, a: Array, b: Array) -> Array:
    """Horner's rule on the digits of `b`, which are short enough for 32 bits to hold each step."""
    width, total = 32 - modulus.bit_length(), a * 0
    for shift in reversed(range(0, modulus.bit_length(), width)):
        digit = (b >> shift) % 2**width
        total = ((total << width) % modulus + a * digit % modulus) % modulus
    return total


_STEPS = {
    "add": lambda modulus, a, b: (a + b) % modulus,
    "sub": lambda modulus, a, b: (a + modulus - b) % modulus,
    "mul": _product,
}
