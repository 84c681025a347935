"""Sharing packed weights between calls.

A kernel first copies the parameters into the order in which it reads them. A decoder or a sampler
calls a scan for each single step, and that copy would cost more than the step, in time and in
memory. Arrays are immutable, so a copy stays valid for as long as the arrays it came from exist.
"""

import weakref
from typing import Any

from ..core.backend import Array
from .plan import Plan


class PackedCopies[Packed]:
    """One kernel's copies, keyed by the arrays that they were made from.

    In training the weights are about to be replaced, so a copy lasts only while some call that
    awaits its backward pass holds it. In inference it lasts as long as the weights.
    """

    def __init__(self, plan: Plan) -> None:
        roles = [x.role for x in plan.arrays.inputs]
        self._parameters = [i for i, role in enumerate(roles) if role in ("vector", "weight")]
        self._numbers, self._is_training = plan.arrays.numbers, plan.backward is not None
        self._entries: dict[tuple[int, ...], tuple[bytes, weakref.ref[Packed], Any]] = {}

    def find(self, arrays: list[Array]) -> Packed | None:
        """The copy of the parameters among a kernel's arrays, if there is one."""
        entry = self._entries.get(tuple([id(arrays[i]) for i in self._parameters]))
        return entry[1]() if entry and entry[0] == arrays[self._numbers].tobytes() else None

    def store(self, arrays: list[Array], packed: Packed) -> None:
        """Make a finished copy available to later calls."""
        sources, entries = [arrays[i] for i in self._parameters], self._entries
        key = tuple(map(id, sources))

        def evict(_: object) -> None:
            entries.pop(key, None)

        references: Any  # an id may be used again, so the entry must not outlast its sources
        if self._is_training:
            references = sources  # and the entry goes with the copy
        else:
            references = packed, [weakref.ref(source, evict) for source in sources]
        entries[key] = arrays[self._numbers].tobytes(), weakref.ref(packed, evict), references
