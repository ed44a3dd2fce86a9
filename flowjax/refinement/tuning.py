"""Chooses when to repair, from repairs that were tried on held-out rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowjax.data.batching import grouped
from flowjax.validator.calibration import RepairRule

_FIXES_PER_BREAK = 3
_LONGEST_GROWTH = 1.25
_LEAST_ROWS = 30
# The last fixes come from low scores, where most of the decoding is wasted.
_NEARLY = 0.85
_THRESHOLDS = np.arange(19, 4, -1) / 20
_MARGINS = np.arange(16, 0, -1) / 4

LOWEST_THRESHOLD = float(_THRESHOLDS.min())


class Trial(NamedTuple):
    """An answer and its best candidate. With no candidate, the gain is minus infinity."""

    kind: str
    score: float
    gain: float
    wrong_before: bool
    wrong_after: bool
    characters_before: int
    characters_after: int


def choose_rules(trials: Sequence[Trial]) -> dict[str, RepairRule]:
    """A rule for each kind of answer that has enough trials to show one that pays."""
    kinds = ([trials[index] for index in some] for some in grouped([t.kind for t in trials]))
    rules = {own[0].kind: _best_rule(own) for own in kinds if len(own) >= _LEAST_ROWS}
    return {kind: rule for kind, rule in rules.items() if rule is not None}


def _best_rule(trials: Sequence[Trial]) -> RepairRule | None:
    """Of the rules with nearly the most net fixes, at three a break, the one that tries least."""
    _, score, gain, before, after, old, new = map(np.array, zip(*trials, strict=True))
    gains = {}
    for threshold in _THRESHOLDS:
        for margin in _MARGINS:
            replaced = (score >= threshold) & (gain >= margin)
            fixed, broken = np.sum(replaced & before & ~after), np.sum(replaced & after & ~before)
            growth = np.where(replaced, new, old).sum() / old.sum()
            # One break is added, since the best of many rules looks better than it is.
            pays = fixed >= _FIXES_PER_BREAK * (broken + 1) and growth <= _LONGEST_GROWTH
            if pays:
                gains[RepairRule(float(threshold), float(margin))] = fixed - broken
    enough = _NEARLY * max(gains.values(), default=0)
    good = (rule for rule, net in gains.items() if net >= enough)
    return max(good, key=lambda rule: (rule.threshold, gains[rule], rule.margin), default=None)
