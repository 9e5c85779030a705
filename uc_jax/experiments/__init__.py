"""The experiments: a frozen config in, a table out, and a verdict on each claim."""

import lazy_loader

# The names are listed in `__init__.pyi`, and each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
