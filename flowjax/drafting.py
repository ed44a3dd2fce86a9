"""Writes answers and branches from them, each branch starting from its answer's own cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from flowjax.author import Author, Written
from flowjax.data.batching import Tokens, chunks, lane_width, round_up
from flowjax.data.rows import Row, RowError, read_request
from flowjax.decoding.pool import Cache, Job, Prefix, copy_prefixes, filled_to, job_rows
from flowjax.decoding.scheduler import Arrival
from flowjax.decoding.state import DecodeState
from flowjax.models.sharding import replicate, to_host
from flowjax.refinement.clamp import NO_BLOCK, Clamp, Clamping, calibrate_clamp
from flowjax.refinement.rivals import Fork, Forking
from flowjax.refinement.settings import RepairSettings
from flowjax.refinement.strategies import Branch
from flowjax.refinement.watching import Log, Watcher


class Draft(NamedTuple):
    """An answer, with the watcher's log of its positions unless a clamp bent them."""

    written: Written
    log: Log | None
    branch: Branch | None = None
    decoded: int = 0  # tokens, with the stop token
    budget: int | None = None


@dataclass
class Case:
    """One row's answer, and the branches from it."""

    number: int
    row: Row
    prompt: Tokens
    roles: Tokens
    budget: int  # the most tokens in a whole answer
    original: Draft = Draft(Written([], "", None), None)  # until there is one
    error: RowError | None = None
    candidates: list[Draft] = field(default_factory=list)
    pending: int = 0


Plan = Callable[[Case], list[Branch]]
# Cases whose prompts and answers lie in one cache.
Cached = tuple[Cache, list[tuple[Case, Prefix]]]


class Drafter:
    """Runs one set of cases. `plan` sees each original answer and says where to branch."""

    def __init__(
        self,
        author: Author,
        watcher: Watcher | None,
        plan: Plan,
        settings: RepairSettings,
        positions: int,
        advance: Callable[[int], object] = lambda _: None,
    ) -> None:
        self._author, self.watcher, self._plan, self._settings = author, watcher, plan, settings
        self._positions, self._advance = positions, advance
        ranks = max(settings.start_rivals, settings.culprit_rivals, 1)
        self._branches = settings.strategy != "none"
        riders = [Clamping(), Forking(ranks)] * self._branches + ([watcher] if watcher else [])
        self.scheduler = author.scheduler(riders)
        arch, sites = author.model.arch, settings.sites
        self._no_clamp = Clamp._make(
            (
                np.full(sites, NO_BLOCK, np.int32),
                np.int32(0),
                np.zeros((sites, arch.dim, min(settings.clamp.rank, arch.dim)), np.float32),
                np.zeros(sites, np.float32),
            )
        )

    def open(self, number: int, row: Row) -> tuple[Case, Job] | RowError:
        """A row that has no answer yet, and the job that writes one."""
        author = self._author
        if isinstance(job := author.job(number, row), RowError):
            return job
        roles = author.model.codec.prompt_roles(read_request(row), author.style, job.tokens)
        case = Case(number, row, job.tokens, roles, author.max_new_tokens)
        return case, self._job(case, [], None, self._no_clamp, self.blank_log(case))

    def blank_log(self, case: Case) -> Log | None:
        arch = self._author.model.arch
        return self.watcher.blank_log(arch, case.roles, self._positions) if self.watcher else None

    def write(self, jobs: Iterable[Job]) -> None:
        """Fill in the cases of these jobs from `open`."""
        for _ in self.rounds(self.scheduler.prefills(jobs)):
            pass

    def revisit(self, batches: Iterable[Cached]) -> None:
        """Fill in the candidates of cases whose answers have been read."""
        for _ in self.rounds(arrival for batch in batches for arrival in self._branch(*batch)):
            pass

    def rounds(self, arrivals: Iterable[Arrival], most_steps: int = 2**30) -> Iterator[None]:
        """Pauses after each spell of decoding."""
        for finished in self.scheduler.rounds(arrivals, most_steps):
            answered = []
            for job, prefix in finished:
                case, branch = job.tag
                draft = self._draft(job, case, branch)
                if branch is not None:
                    case.candidates += [draft] if isinstance(draft, Draft) else []
                    case.pending -= 1
                    self._advance(not case.pending)
                elif isinstance(draft, Draft):
                    case.original = draft
                    answered.append((case, prefix))
                else:
                    case.error = draft
                    self._advance(1)
            self.scheduler.put_first(self._branch(self.scheduler.pool.state.cache, answered))
            yield

    def read_so_far(self, case: Case) -> tuple[list[int], Any, bool]:
        """The tokens of a lone case's answer that have been read, their log, and if that is all."""
        pool = self.scheduler.pool
        writing = [place for place, job in pool.jobs.items() if job.tag[1] is None]
        for job, _ in pool.peek(writing):
            return job.tokens[len(case.prompt) : -1].tolist(), job.notes[-1], False
        return case.original.written.ids, case.original.log, True

    def _draft(self, job: Job, case: Case, branch: Branch | None) -> Draft | RowError:
        written = self._author.written(job, len(case.prompt), case.budget)
        if isinstance(written, RowError):
            return written
        log = job.notes[-1] if self._watched(branch) else None
        kept = branch.token if branch else 0
        decoded = len(written.ids) + (written.stop_reason == "stop_token") - kept
        return Draft(written, log, branch, decoded, case.budget)

    def _watched(self, branch: Branch | None) -> bool:
        return self.watcher is not None and not (branch and branch.blocks)

    def _branch(self, cache: Cache, answered: list[tuple[Case, Prefix]]) -> Iterator[Arrival]:
        planned = [(case, prefix, self._plan(case)) for case, prefix in answered]
        self._advance(sum(not branches for *_, branches in planned))
        model = self._author.model
        shards, on_cpu = model.mesh.shape["data"], model.decoder.target.on_cpu
        for group in chunks((item for item in planned if item[2]), shards * (4 if on_cpu else 16)):
            # A CPU pays for padding, and an accelerator for each shape that it compiles.
            size = round_up(len(group), shards, 4) if on_cpu else shards * 16
            cases, prefixes, plans = zip(*filled_to(size, group), strict=True)
            capacity = lane_width(max(len(prefix.slots) for prefix in prefixes), halves_from=256)
            copied = copy_prefixes(cache, prefixes, capacity, model.mesh)
            clamps = self._calibrate(cases, prefixes, plans, copied, capacity)
            jobs, starts = [], []
            for lane, (case, prefix, branches) in enumerate(group):
                case.pending = len(branches)
                for branch in branches:
                    kept = case.original.written.ids[: branch.token]
                    clamp = clamps[lane] if branch.blocks else self._no_clamp
                    jobs.append(self._job(case, kept, branch, clamp, case.original.log))
                    starts.append(Prefix(lane, np.arange(len(jobs[-1].tokens)), prefix.prefilled))
            yield from self.scheduler.fork(jobs, starts, copied)

    def _calibrate(
        self,
        cases: Sequence[Case],
        prefixes: Sequence[Prefix],
        plans: Sequence[list[Branch]],
        cache: Cache,
        capacity: int,
    ) -> list[Clamp]:
        """For each case, the clamp of the one branch that has any."""
        if not any(branch.blocks for branches in plans for branch in branches):
            return []
        model, jobs = self._author.model, []
        blocks = np.full((len(cases), self._settings.sites), NO_BLOCK, np.int32)
        for lane, (case, branches) in enumerate(zip(cases, plans, strict=True)):
            branch = max(branches, key=lambda branch: len(branch.blocks))
            blocks[lane, : len(branch.blocks)] = branch.blocks
            jobs.append(self._job(case, case.original.written.ids[: branch.token], branch))
        rows, blocks = replicate((job_rows(jobs, prefixes, capacity), blocks), model.mesh)
        state = DecodeState(rows, cache)
        clamps = to_host(calibrate_clamp(model.decoder, state, blocks, self._settings.clamp))
        return [jax.tree.map(lambda part, at=at: part[at], clamps) for at in range(len(cases))]

    def _job(
        self,
        case: Case,
        kept: list[int],
        branch: Branch | None,
        clamp: Clamp | None = None,
        log: Log | None = None,
    ) -> Job:
        tokens = np.concatenate([case.prompt, np.array(kept, np.int32)])
        # One step more reads the last token of an answer that uses its whole budget.
        limit = self._author.limit(len(case.prompt), case.budget) + self._watched(branch)
        key, fork = self._author.key(case.number, case.row), [0, 0, 0]
        if branch is not None:
            key = key + np.uint32(1 + branch.rival)  # so that sampling does not retrace the answer
            fork = [len(tokens), case.original.written.ids[branch.token], branch.rival]
        notes: list[Any] = [clamp, Fork(*np.array(fork, np.int32))] * self._branches
        notes += [log] if self.watcher else []
        return Job(tokens, limit, key, (case, branch), tuple(notes))
