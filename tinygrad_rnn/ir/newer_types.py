"""Types that came with Python 3.15, and that users' cells may hold.

The GPU tests run on CUDA images with an older Python, where each is a class with no instances.
"""

import builtins
import types
from typing import Any

_Absent = type("Absent", (), {})

FrozenDict: Any = getattr(builtins, "frozendict", _Absent)
LazyImport: Any = getattr(types, "LazyImportType", _Absent)
