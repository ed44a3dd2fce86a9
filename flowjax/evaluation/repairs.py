"""An account of repairs that rests on labels alone, never on the detector's scores."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowjax.data.labels import read_label
from flowjax.data.rows import Row
from flowjax.data.splits import source_keys
from flowjax.evaluation.metrics import Bootstrap, share
from flowjax.refinement.nonanswers import is_non_answer

CHANGES = ("fixed", "broken", "refused", "changed", "unchanged")


class Repaired(NamedTuple):
    source: str
    before: str
    after: str
    wrong_before: int
    wrong_after: int
    tokens: int  # decoded for the repair

    @property
    def change(self) -> str:
        """`changed` is a new text with the old label."""
        if self.after == self.before:
            return "unchanged"
        if is_non_answer(self.after):
            return "refused"
        return {1: "fixed", -1: "broken", 0: "changed"}[self.wrong_before - self.wrong_after]


def repair_figures(repairs: Sequence[Repaired]) -> dict[str, Any]:
    """An answer that became a refusal, a blank or a loop is wrong, whatever its label says."""
    changes = [repair.change for repair in repairs]
    before = np.array([repair.wrong_before for repair in repairs])
    labelled = np.array([repair.wrong_after for repair in repairs])
    after = np.select(
        [np.equal(changes, "unchanged"), np.equal(changes, "refused")], [before, 1], labelled
    )
    lengths = np.array([(len(repair.before), len(repair.after)) for repair in repairs]).T
    everything, counts = np.ones(len(repairs)), Counter(changes)
    return {
        "rows": len(repairs),
        **{name: counts[name] for name in CHANGES},
        **Bootstrap([repair.source for repair in repairs]).intervals(
            {
                "wrong_before": share(before, everything),
                "wrong_after": share(after, everything),
                "relative_cut": share(before - after, before),
                "length_ratio": share(lengths[1], lengths[0]),
            }
        ),
        "characters_before": round(float(lengths[0].mean()), 1),
        "characters_after": round(float(lengths[1].mean()), 1),
        "tokens_decoded": round(float(np.mean([repair.tokens for repair in repairs])), 1),
    }


def repairs_of(
    originals: Sequence[Row], refined: Sequence[Row], relabelled: Iterable[Row]
) -> list[Repaired]:
    """`originals` are labelled, and `relabelled` are the replaced rows of `refined`, likewise.

    A new answer that got no label counts as wrong, so that no repair gains by being unjudged.
    """
    new, repairs = iter(relabelled), []
    for source, first, row in zip(source_keys(originals), originals, refined, strict=True):
        last = next(new) if row["repair"]["action"] == "replaced" else first
        wrong = (int(label.value if (label := read_label(r)) else 1) for r in (first, last))
        texts = first["answer"], last["answer"] or ""
        repairs.append(
            Repaired(source, *texts, next(wrong), next(wrong), row["repair"]["tokens_decoded"])
        )
    return repairs
