"""Decides which answers to replace, over one or more rounds, and gives an account of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from flowjax.auditing import Assessed
from flowjax.author import Written
from flowjax.data.outputs import with_answer, with_repair, with_verdict
from flowjax.data.rows import Row, RowError
from flowjax.refinement.nonanswers import is_non_answer
from flowjax.searching import Candidate, Search, Searcher
from flowjax.streaming import Advance, Numbered
from flowjax.validator.calibration import Calibration
from flowjax.validator.scoring import scored_from


def best_candidate(search: Search, calibration: Calibration) -> tuple[Candidate, float] | None:
    """The real answer that scores lowest, and how far its log-odds lie below the original's."""
    original = search.assessed
    logits = {
        index: assessed.scored.logit
        for index, (draft, assessed) in enumerate(search.candidates)
        if isinstance(assessed, Assessed) and not is_non_answer(draft.written.text)
    }
    if not logits or isinstance(original, RowError):
        return None
    best = min(logits, key=logits.__getitem__)
    # On the original's curve, so that a change of length cannot pass for a gain.
    gain = calibration.curve(original.kind).slope * (original.scored.logit - logits[best])
    return search.candidates[best], gain


@dataclass
class _History:
    number: int
    searches: list[Search]
    replacements: list[Candidate] = field(default_factory=list)


@dataclass(frozen=True)
class Repairer:
    searcher: Searcher

    def refine(self, chunk: Sequence[Numbered], advance: Advance) -> list[dict[str, Any]]:
        return self._settle(chunk, self.searcher.revisit(chunk, advance))

    def generate(self, chunk: Sequence[Numbered], advance: Advance) -> list[dict[str, Any]]:
        return self._settle(chunk, self.searcher.write(chunk, advance))

    def refuse(self, row: Row, error: RowError) -> dict[str, Any]:
        return self._output(_History(0, [Search(row, error)]))

    def refuse_to_generate(self, row: Row, error: RowError) -> dict[str, Any]:
        return self._output(_History(0, [Search(row, error, error)]))

    def stream(self, row: Row) -> Iterator[dict[str, Any]]:
        """Each token with its scores, one step after it is decided; then the whole row."""
        searcher = self.searcher
        codec, calibration = searcher.author.model.codec, searcher.auditor.calibration
        drafter = searcher.drafter()
        if isinstance(opened := drafter.open(0, row), RowError):
            yield {"row": self.refuse_to_generate(row, opened)}
            return
        case, job = opened
        shown, count = "", 0
        for _ in drafter.rounds(drafter.scheduler.prefills([job]), most_steps=1):
            ids, log, whole = drafter.read_so_far(case)
            while count < len(ids):
                count += 1
                text = codec.decode(ids[:count])
                if count < len(ids) or not whole:  # half a character waits for its other half
                    text = text.rstrip("\ufffd")
                scored = scored_from(log.trail, count)
                curve = calibration.curve(searcher.kind(case, count))
                yield {
                    "token": count - 1,
                    "id": ids[count - 1],
                    "text": text[len(shown) :],
                    "token_score": float(calibration.tokens(scored.events[-1].max())),
                    "block": int(scored.events[-1].argmax()),
                    "score": float(curve(scored.logit)),
                }
                shown = max(shown, text, key=len)
        yield {"row": self._settle([(0, row)], searcher.concluded([row], [case]))[0]}

    def _settle(self, chunk: Sequence[Numbered], searches: list[Search]) -> list[dict[str, Any]]:
        searcher = self.searcher
        histories = [_History(n, [found]) for (n, _), found in zip(chunk, searches, strict=True)]
        active = histories
        for rounds_left in reversed(range(searcher.settings.rounds)):
            choices = [(history, self._choice(history.searches[-1])) for history in active]
            for history, choice in choices:
                history.replacements += [choice] if choice else []
            active = [history for history, choice in choices if choice]
            if not (active and rounds_left):
                break
            spent = {h.number: sum(search.tokens for search in h.searches) for h in active}
            again = [(history.number, self._output(history)) for history in active]
            for history, found in zip(
                active, searcher.revisit(again, lambda _: None, spent), strict=True
            ):
                history.searches.append(found)
        return [self._output(history) for history in histories]

    def _choice(self, search: Search) -> Candidate | None:
        """Only verified repair looks before it leaps; the paper and its controls always replace."""
        if self.searcher.settings.strategy != "verified":
            return next(iter(search.candidates), None)
        calibration = self.searcher.auditor.calibration
        best = best_candidate(search, calibration)
        if best is None or isinstance(search.assessed, RowError):
            return None
        return best[0] if best[1] >= calibration.repair_rule(search.assessed.kind).margin else None

    def _output(self, history: _History) -> dict[str, Any]:
        author, auditor, first = self.searcher.author, self.searcher.auditor, history.searches[0]
        row = first.row
        if first.written is not None:
            row = with_answer(row, author.fields(first.written))
        audited = with_verdict(row, auditor.fields(first.assessed))
        tried, new = sum(search.tried for search in history.searches), None
        action = "kept" if tried else "not_needed"
        if isinstance(first.assessed, RowError):
            action = "not_scored"
        elif history.replacements:
            action, (draft, assessed) = "replaced", history.replacements[-1]
            new = author.fields(draft.written, draft.budget) | auditor.fields(assessed)
        account = {
            "action": action,
            "strategy": self.searcher.settings.strategy,
            "candidates": tried,
            "tokens_decoded": sum(search.tokens for search in history.searches),
            "steps": [draft.branch.fields() for draft, _ in history.replacements if draft.branch],
            "original_culprit": audited["culprit"],
        }
        return with_repair(audited, _original_text(first), new, account)


def _original_text(search: Search) -> str | None:
    if isinstance(search.assessed, Assessed):
        return search.assessed.answer
    return search.written.text if isinstance(search.written, Written) else None
