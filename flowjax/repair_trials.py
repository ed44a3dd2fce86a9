"""Tries verified repair on rows that have gold answers, to learn when it pays."""

from collections.abc import Iterable
from dataclasses import replace

from flowjax.auditing import Assessed, Auditor
from flowjax.author import Author
from flowjax.data.rows import Row, RowError, read_golds
from flowjax.labelling.gold import MATCHES, Match
from flowjax.refinement.settings import RepairSettings
from flowjax.refinement.tuning import LOWEST_THRESHOLD, Trial, choose_rules
from flowjax.repairing import best_candidate
from flowjax.searching import Search, Searcher
from flowjax.streaming import stream_results
from flowjax.validator.calibration import Calibration, RepairRule

# Enough to choose two numbers, and each costs several decoded answers.
_MOST_ROWS = 500


def tuned_for_repair(
    auditor: Auditor, rows: Iterable[Row], match: Match, progress: bool = False
) -> Calibration:
    """The auditor's calibration, with rules for the kinds of answer that these rows cover."""
    calibration, extractor = auditor.calibration, auditor.extractor
    usable = [row for row in rows if _has_gold(row)][:_MOST_ROWS]
    if not usable:
        return calibration
    eager = dict.fromkeys(calibration.novelty_limits, RepairRule(LOWEST_THRESHOLD, 0.0))
    searcher = Searcher(
        replace(auditor, calibration=replace(calibration, repair=eager)),
        Author(extractor.model, extractor.style),
        RepairSettings(),
    )
    opened = iter(usable), len(usable)
    searches = stream_results(
        extractor.model, opened, searcher.revisit, Search, "Trying repairs", progress
    )
    return with_rules(calibration, searches, match)


def with_rules(calibration: Calibration, searches: Iterable[Search], match: Match) -> Calibration:
    trials = []
    for search in searches:
        if isinstance(original := search.assessed, Assessed):
            best = best_candidate(search, calibration)
            texts = original.answer, best[0].draft.written.text if best else original.answer
            before, after = (not MATCHES[match](text, read_golds(search.row)) for text in texts)
            score = float(calibration.curve(original.kind)(original.scored.logit))
            gain = best[1] if best else float("-inf")
            trials.append(Trial(original.kind, score, gain, before, after, *map(len, texts)))
    return replace(calibration, repair={**calibration.repair, **choose_rules(trials)})


def _has_gold(row: Row) -> bool:
    try:
        return bool(read_golds(row))
    except RowError:
        return False
