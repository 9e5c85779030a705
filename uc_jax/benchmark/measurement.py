"""A figure and its target."""

import math
from typing import Any, NamedTuple


class Measurement(NamedTuple):
    """A figure that should be `at least` or `at most` any target, and the times behind it."""

    name: str
    value: float
    unit: str
    should_be: str
    target: float | None
    details: dict[str, float]

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        at_least = self.should_be == "at least"
        return bool(self.value >= self.target if at_least else self.value <= self.target)

    def as_json(self) -> dict[str, Any]:
        """A faulty device may give a NaN, which JSON cannot hold."""
        value = float(self.value) if math.isfinite(self.value) else None
        return self._asdict() | {"value": value, "met": self.met}


def speedup(name: str, target: float, seconds: dict[str, float]) -> Measurement:
    """`seconds` holds the baseline's time, then ours."""
    baseline, ours = seconds.values()
    details = {f"{contender}_seconds": time for contender, time in seconds.items()}
    return Measurement(name, baseline / ours, "×", "at least", target, details)
