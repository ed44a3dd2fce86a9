"""One round of repair: scores answers, branches from the suspect ones, and scores the branches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from flowjax.auditing import Assessed, Auditor
from flowjax.author import Author, Written
from flowjax.data.batching import chunks, round_up
from flowjax.data.rows import Row, RowError, Status, read_answer, read_request
from flowjax.data.rows import field as row_field
from flowjax.decoding.pool import Prefix
from flowjax.drafting import Cached, Case, Draft, Drafter
from flowjax.errors import ConfigError
from flowjax.extraction import Encoded, Reading, Skipped, reading
from flowjax.refinement.settings import RepairSettings
from flowjax.refinement.strategies import Branch, plan_branches
from flowjax.refinement.watching import Log, Watcher
from flowjax.streaming import Advance, Numbered
from flowjax.validator.calibration import answer_kind
from flowjax.validator.scoring import follow_answers, score_answers, scored_from

# Answers of like length are read together, so that the pool's cache suits them all.
_SORTED_ROWS = 128


class Candidate(NamedTuple):
    draft: Draft
    assessed: Assessed | RowError


@dataclass
class Search:
    """What a round found for one row."""

    row: Row
    assessed: Assessed | RowError
    written: Written | RowError | None = None  # where the round wrote the answer itself
    tried: int = 0  # branches
    tokens: int = 0  # that the branches decoded
    candidates: list[Candidate] = field(default_factory=list)  # those with a new text


@dataclass(frozen=True)
class Searcher:
    """With no `max_new_tokens`, a generated row keeps the budget that it was written with."""

    auditor: Auditor
    author: Author
    settings: RepairSettings
    max_new_tokens: int | None = None

    @property
    def watcher(self) -> Watcher | None:
        """None where a position's score depends on later ones, as in the paper's preset."""
        extractor, validator = self.auditor.extractor, self.auditor.validator
        if extractor.frames and extractor.settings.positionwise and validator.settings.causal:
            return Watcher(extractor.frames, validator, extractor.settings)
        return None

    def write(self, chunk: Sequence[Numbered], advance: Advance) -> list[Search]:
        """Answers rows, scoring each token as it is decoded."""
        drafter = self.drafter(advance)
        opened = [drafter.open(number, row) for number, row in chunk]
        drafter.write(item[1] for item in opened if not isinstance(item, RowError))
        cases = [item if isinstance(item, RowError) else item[0] for item in opened]
        return self.concluded([row for _, row in chunk], cases)

    def drafter(self, advance: Advance = lambda _: None) -> Drafter:
        if self.watcher is None:
            raise ConfigError(
                "This detector needs a whole answer before it can score any of it, so it cannot "
                "run during decoding. Generate first, then refine."
            )

        def plan(case: Case) -> list[Branch]:
            return self._plan(case, self.assess_draft(case, case.original), 0)

        positions = self.author.max_new_tokens + 1
        return Drafter(self.author, self.watcher, plan, self.settings, positions, advance)

    def concluded(self, rows: Sequence[Row], cases: Sequence[Case | RowError]) -> list[Search]:
        """The searches of cases whose answers a drafter has written."""
        searches, answered = [], []
        for row, case in zip(rows, cases, strict=True):
            if error := (case if isinstance(case, RowError) else case.error):
                searches.append(Search(row, error, error))
            elif isinstance(case, Case):
                original = case.original
                searches.append(Search(row, self.assess_draft(case, original), original.written))
                answered.append((case, searches[-1]))
        self._add_candidates(answered)
        return searches

    def revisit(
        self, chunk: Sequence[Numbered], advance: Advance, spent: Mapping[int, int] = {}
    ) -> list[Search]:
        """Reads rows' own answers. `spent` has the tokens that earlier rounds used, by number."""
        searches: dict[int, Search] = {}
        usable: list[tuple[Case, Encoded]] = []
        for number, row in chunk:
            if isinstance(item := self.auditor.extractor.encode(row), Skipped):
                searches[number] = Search(row, RowError(item.status, item.detail))
            else:
                usable.append((self._case(number, row, item), item))

        def plan(case: Case) -> list[Branch]:
            return self._plan(case, searches[case.number].assessed, spent.get(case.number, 0))

        # Only verified repair compares candidates; the others leave the loop as plain as can be.
        watcher = self.watcher if self.settings.strategy == "verified" else None
        positions = round_up(max((case.budget for case, _ in usable), default=1), 32) + 1
        drafter = Drafter(self.author, watcher, plan, self.settings, positions, advance)
        usable.sort(key=lambda pair: len(pair[0].prompt))
        drafter.revisit(
            cached
            for some in chunks(usable, _SORTED_ROWS)
            for cached in self._read(some, drafter, searches)
        )
        self._add_candidates([(case, searches[case.number]) for case, _ in usable])
        return [searches[number] for number, _ in chunk]

    def assess_draft(self, case: Case, draft: Draft) -> Assessed | RowError:
        """From the scores that were logged while it was decoded."""
        ids, text, _ = draft.written
        located = self.author.model.codec.locate(ids, text)
        if located is None or draft.log is None or not text.strip():
            return RowError(Status.NO_ANSWER, "The answer is blank.")
        scored = scored_from(draft.log.trail, len(ids))
        if not np.isfinite(scored.logit):
            return RowError(Status.NOT_FINITE, "The model's states overflowed or hold NaN.")
        return Assessed(text, located.offsets, scored, self.kind(case, len(ids)))

    def kind(self, case: Case, tokens: int) -> str:
        return answer_kind(read_request(case.row).task, tokens)

    def _case(self, number: int, row: Row, item: Encoded) -> Case:
        start, budget = item.watched[1], self.max_new_tokens
        ids = item.tokens[start:].tolist()
        if budget is None:
            noted = row_field(row, "generation")
            noted = noted.get("max_new_tokens") if isinstance(noted, Mapping) else None
            known = type(noted) is int and 0 < noted <= self.author.model.arch.max_positions
            # With room to spare, so that a long answer's repair is not cut short.
            budget = noted if known else max(self.author.max_new_tokens, len(ids) * 5 // 4)
        case = Case(
            number, row, item.tokens[:start], item.roles[:start], max(budget or 0, len(ids))
        )
        case.original = Draft(Written(ids, read_answer(row), None), None)
        return case

    def _read(
        self, usable: list[tuple[Case, Encoded]], drafter: Drafter, searches: dict[int, Search]
    ) -> Iterator[Cached]:
        """Audits the answers, and keeps each batch's cache for their branches."""
        extractor, validator = self.auditor.extractor, self.auditor.validator
        model, items = extractor.model, [item for _, item in usable]
        for batch, evidence, cache in extractor.passes(items, validator.channels, keep_cache=True):
            assert cache is not None
            read: list[tuple[Case, Prefix, Reading]] = []
            for own, (index, lane, slots) in zip(evidence, batch.placements, strict=True):
                case = usable[index][0]
                if isinstance(item := reading(case.row, own, items[index].offsets), Skipped):
                    searches[case.number] = Search(case.row, RowError(item.status, item.detail))
                else:
                    read.append((case, Prefix(lane, slots, len(slots)), item))

            answers = [item.evidence for *_, item in read]
            if drafter.watcher is None:
                scores = score_answers(validator, answers, model.mesh)
            else:
                trails = follow_answers(validator, answers, model.mesh)
                scores = [scored_from(trail, len(trail.answer) - 1) for trail in trails]
                for (case, _, item), trail in zip(read, trails, strict=True):
                    log = _filled(drafter.blank_log(case), trail, item)
                    case.original = case.original._replace(log=log)
            for (case, _, item), scored in zip(read, scores, strict=True):
                searches[case.number] = Search(case.row, Assessed.of(item, scored))
            yield cache, [(case, prefix) for case, prefix, _ in read]

    def _plan(self, case: Case, assessed: Assessed | RowError, spent: int) -> list[Branch]:
        if isinstance(assessed, RowError):
            return []
        calibration, settings = self.auditor.calibration, self.settings
        score = calibration.curve(assessed.kind)(assessed.scored.logit)
        if score < calibration.repair_rule(assessed.kind).threshold:
            return []
        if settings.token_budget is not None:
            settings = replace(settings, token_budget=max(settings.token_budget - spent, 0))
        random = np.random.default_rng([*self.author.key(case.number, case.row), spent])
        return plan_branches(assessed.scored.events, settings, case.budget, random)

    def _add_candidates(self, pairs: Sequence[tuple[Case, Search]]) -> None:
        """A clamp bends the states that the validator reads, so its text is audited afresh."""
        unscored: list[tuple[Search, Draft]] = []
        for case, search in pairs:
            search.tried = len(case.candidates)
            search.tokens = sum(draft.decoded for draft in case.candidates)
            # In the plan's order, since the order of finishing depends on the batch.
            for draft in sorted(case.candidates, key=lambda draft: draft.branch or ()):
                if draft.written.text.strip() == case.original.written.text.strip():
                    continue
                if draft.log is None:
                    unscored.append((search, draft))
                else:
                    search.candidates.append(
                        Candidate(draft._replace(log=None), self.assess_draft(case, draft))
                    )
        rows = [{**search.row, **self.author.fields(draft.written)} for search, draft in unscored]
        for (search, draft), result in zip(unscored, self.auditor.assess(rows), strict=True):
            search.candidates.append(Candidate(draft, result))


def _filled(log: Any, trail: Any, item: Reading) -> Log:
    """A blank log, as it would be had the answer been decoded under the watcher."""
    for blank, values in zip(log.trail, trail, strict=True):
        blank[: len(values)] = values
    if "confidence" in item.evidence:
        log.chosen[: len(item.offsets)] = item.evidence["confidence"][1:, 0]
    return log
