"""Counts what a summary needs of the rows as they are written."""

from collections import Counter
from typing import Any

from flowjax.data.outputs import AUDIT, GENERATION, LABELLING, REPAIR
from flowjax.data.rows import Row

_COUNTED = {
    AUDIT: ("status", "flagged", "out_of_distribution"),
    GENERATION: ("status", "stop_reason"),
    LABELLING: ("label", "label_status"),
}


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, Any]] = Counter()

    def add(self, row: Row) -> None:
        # A user's own field of the same name may hold anything, so only flowjax's are counted.
        names = {name for fields, own in _COUNTED.items() if fields.found_in(row) for name in own}
        self._counts.update((name, str(row.get(name))) for name in names)
        if REPAIR.found_in(row) and isinstance(row["repair"], dict):
            self._counts["action", row["repair"].get("action")] += 1

    def of(self, name: str) -> Counter[str]:
        return Counter({value: n for (field, value), n in self._counts.items() if field == name})

    @property
    def scored(self) -> int:
        return self.of("status")["ok"]

    @property
    def flagged(self) -> int:
        return self.of("flagged")["True"]
