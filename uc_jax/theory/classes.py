"""The labellings that classical hypothesis classes give to a set of points.

Each class gives a boolean table of shape `(hypotheses, points)`, for `vc_dimension`,
`growth_function` or `exact_rademacher`. The functions run on the host and cannot be traced.
"""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from uc_jax import _checks
from uc_jax._tracing import host_only
from uc_jax.theory._arrays import FINITE, checked, on_host
from uc_jax.theory.shattering import Table, distinct_rows

_MAX_ENTRIES = 2**27
_MAX_HALFSPACE_WORK = 5 * 10**6
# Float64 resolves the phase at the last of this many points, and not much further.
_MAX_SINE_POINTS = 48
_ADVICE = ": use fewer points, or count the labellings with log_sauer"


@host_only()
def threshold_labellings(x: ArrayLike) -> Table:
    r"""Lists every labelling of the points by thresholds, a class of VC dimension 1.

    .. math::
        h_t(x) = \mathbf{1}[x \ge t].

    Args:
        x: Real numbers of shape `(points,)`. They may repeat.

    Returns:
        Booleans of shape `(hypotheses, points)`, with a row for each distinct labelling.

    Raises:
        InputError: If the table would have more than :math:`2^{27}` entries.

    Examples:
        >>> threshold_labellings([0.3, 0.1]).astype(int).tolist()
        [[1, 1], [1, 0], [0, 0]]
    """
    line = _line("x", x)
    cuts = np.append(np.unique(line), math.inf)
    _fits(len(cuts), len(line))
    return line >= cuts[:, None]


@host_only()
def interval_labellings(x: ArrayLike) -> Table:
    r"""Lists every labelling of the points by intervals, a class of VC dimension 2.

    .. math::
        h_{a,b}(x) = \mathbf{1}[a \le x \le b].

    Args:
        x: Real numbers of shape `(points,)`. They may repeat.

    Returns:
        Booleans of shape `(hypotheses, points)`, with a row for each distinct labelling.

    Raises:
        InputError: If the table would have more than :math:`2^{27}` entries.

    Examples:
        >>> interval_labellings([0.1, 0.3]).astype(int).tolist()
        [[0, 0], [1, 0], [1, 1], [0, 1]]
    """
    line = _line("x", x)
    values = np.unique(line)
    _fits(math.comb(len(values) + 1, 2) + 1, len(line))
    low, high = (values[ends, None] for ends in np.triu_indices(len(values)))
    return np.vstack([np.zeros(len(line), bool), (low <= line) & (line <= high)])


@host_only()
def rectangle_labellings(x: ArrayLike) -> Table:
    r"""Lists every labelling of the points by axis-aligned boxes, a class of VC dimension 2d.

    .. math::
        h_{a,b}(x) = \mathbf{1}[a_j \le x_j \le b_j \text{ for } j = 1, \dots, d].

    Args:
        x: Inputs of shape `(points, d)`. They may repeat.

    Returns:
        Booleans of shape `(hypotheses, points)`, with a row for each distinct labelling.

    Raises:
        InputError: If the enumeration would list more than :math:`2^{27}` labels, counting
            duplicates.
    """
    points = _points(x)
    table = np.ones((1, len(points)), bool)
    listed = 0
    for axis in points.T:
        if len(table) == 2 ** len(points):
            break
        slabs = interval_labellings(axis)
        listed += len(table) * len(slabs)
        _fits(listed, len(points))
        table = (table[:, None] & slabs).reshape(-1, len(points))
        table = table[distinct_rows(table)]
    return table


@host_only()
def halfspace_labellings(x: ArrayLike) -> Table:
    r"""Lists every labelling of the points by half-spaces, a class of VC dimension d + 1.

    .. math::
        h_{w,b}(x) = \mathbf{1}[w \cdot x + b > 0].

    It uses exact rational arithmetic, so the points need not be in general position.

    Args:
        x: Inputs of shape `(points, d)`. They may repeat.

    Returns:
        Booleans of shape `(hypotheses, points)`, with a row for each distinct labelling.

    Raises:
        InputError: If the enumeration would take too long, as for 150 points in the plane.
    """
    points = _points(x)
    count, dimension = points.shape
    work, bits = 0, 53 + int(np.ptp(np.frexp(np.append(points, 1))[1]))
    for size in range(min(count, dimension) + 1):
        work += math.comb(count, size) * count * (dimension + 1) * (1 + size * bits // 500) ** 2
        _checks.at_most("the step count to list half-spaces", work, _MAX_HALFSPACE_WORK, _ADVICE)
    normals = {}
    for index, point in enumerate(points):
        exact = [Fraction(value) for value in (*point, 1.0)]
        scale = max(value.denominator for value in exact)
        normals[1 << index] = [int(value * scale) for value in exact]
    cells = sorted(_cells(normals, {}))
    return np.array([[cell >> index & 1 for index in range(count)] for cell in cells], bool)


@host_only()
def sine_labellings(x: ArrayLike, frequencies: ArrayLike) -> Table:
    r"""Labels the points by sine classifiers, a one-parameter class of infinite VC dimension.

    .. math::
        h_w(x) = \mathbf{1}[\sin(w x) \ge 0].

    Args:
        x: Real numbers of shape `(points,)`. They may repeat.
        frequencies: The values of :math:`w`, of shape `(hypotheses,)`. See `sine_frequency`.

    Returns:
        Booleans of shape `(hypotheses, points)`, with a row for each frequency.

    Raises:
        InputError: If the table would have more than :math:`2^{24}` entries.
    """
    line, rates = _line("x", x), _line("frequencies", frequencies)
    _fits(8 * len(rates), len(line))
    return np.sin(np.outer(rates, line)) >= 0


@host_only()
def sine_frequency(labels: ArrayLike) -> np.ndarray:
    r"""A frequency at which the sine classifier gives chosen labels to the points 1/2, 1/4, ...

    The classifier :math:`\mathbf{1}[\sin(w x) \ge 0]` gives the label :math:`y_i` to
    :math:`x_i = 2^{-i}`, for :math:`i = 1, \dots, n`, when

    .. math::
        w = \pi \Big(\frac{1}{2} + \sum_{i : y_i \ne 1} 2^i\Big).

    So the class shatters these points for every :math:`n`.

    Args:
        labels: The :math:`y_i`, of shape `(..., n)`, as booleans, 0 and 1, or -1 and 1.

    Returns:
        The frequency :math:`w`, of shape `(...)`.

    Raises:
        InputError: If :math:`n` exceeds 48, near the limit at which float64 resolves the phase.

    Examples:
        >>> w = sine_frequency([True, False, True])
        >>> sine_labellings([1 / 2, 1 / 4, 1 / 8], [w]).tolist()
        [[True, False, True]]
    """
    wanted = np.atleast_1d(on_host("labels", labels))
    if not any(np.isin(wanted, (other, 1)).all() for other in (0, -1)):
        raise _checks.InputError("labels must be booleans, 0 and 1, or -1 and 1")
    _checks.at_most("the number of labels", wanted.shape[-1], _MAX_SINE_POINTS)
    return math.pi * (0.5 + (wanted < 1) @ 2.0 ** np.arange(1, wanted.shape[-1] + 1))


def _line(name: str, values: ArrayLike) -> np.ndarray:
    points = _points(values, name)
    if points.shape[1] != 1:
        raise _checks.InputError(f"{name} must hold single numbers, not shape {points.shape}")
    return points[:, 0]


def _points(values: ArrayLike, name: str = "x") -> np.ndarray:
    points = checked(name, values, FINITE)
    if points.ndim not in (1, 2) or not points.size:
        raise _checks.InputError(f"{name} must have shape (points, d), not {points.shape}")
    return points.reshape(len(points), -1)


def _fits(rows: int, points: int) -> None:
    _checks.at_most("the number of labels to list", rows * points, _MAX_ENTRIES, _ADVICE)


def _cells(normals: dict[int, list[int]], known: dict[int, set[int]]) -> set[int]:
    """The cells of the hyperplane arrangement {v·w = 0}, each as a bit mask of the v with v·w > 0.

    Every cell has a facet in one of the hyperplanes. That facet is a cell of the arrangement which
    the others induce there, and borders one cell on each side. So the search recurses into each
    hyperplane.

    Args:
        normals: Maps each point's bit to its nonzero integer normal v.
        known: Cache of the induced arrangements, keyed by the mask of the points that remain.
    """
    planes: dict[tuple[int, ...], list[int]] = {}
    for bit, normal in normals.items():
        divisor = math.gcd(*normal) * (1 if next(filter(None, normal)) > 0 else -1)
        planes.setdefault(tuple(value // divisor for value in normal), [0, 0])[divisor < 0] |= bit
    cells: set[int] = set()
    all_bits = sum(normals)
    for plane, sides in planes.items():
        left = all_bits - sum(sides)
        if left not in known:
            axis = next(index for index, value in enumerate(plane) if value)
            within = {
                bit: [
                    a * plane[axis] - b * normal[axis] for a, b in zip(normal, plane, strict=True)
                ]
                for bit, normal in normals.items()
                if bit & left
            }
            known[left] = _cells(within, known) if left else {0}
        cells.update(cell | side for cell in known[left] for side in sides)
    return cells
