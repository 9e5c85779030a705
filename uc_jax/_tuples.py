"""Lets a released named tuple gain attributes, and still unpack as it did."""

from typing import Any, Self


class WithExtras:
    """Comes before the named tuple among a class's bases. The class gives each extra's default."""

    def _replace(self, **changes: Any) -> Self:
        """A copy with these fields or extras changed."""
        base: Any = super()
        extras = {
            x: changes.pop(x) for x in [*changes] if x not in base._fields and hasattr(self, x)
        }
        changed = base._replace(**changes)
        vars(changed).update(vars(self) | extras)
        return changed
