"""Moves the memory that holds a large pod's Python objects onto huge pages, where Linux can.

Python allocates them on small pages, and their addresses then miss in the TLB, even to prefetch.
"""

import cython

if not cython.compiled:
    from maiaray.emulator.sim.pointers import Address, use_huge_page

_PAGE_BITS, _FEW = 21, 4


class HugePages:
    def __init__(self) -> None:
        self._latest = 0
        self._seen: set[int] = set()
        self._filling: list[int] = []
        """The last few, which may not be wholly mapped yet. A small run has no others."""

    def note(self, thing: object) -> None:
        """It is new, and will be used often."""
        page = cython.cast(cython.size_t, cython.cast(Address, thing)) >> _PAGE_BITS
        if page != self._latest and page not in self._seen:
            self._seen.add(page)
            self._filling.append(page)
            if len(self._seen) > _FEW:
                full = self._filling.pop(0)
                use_huge_page(cython.cast(Address, full << _PAGE_BITS), 1 << _PAGE_BITS)
        self._latest = page
