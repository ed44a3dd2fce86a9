"""From rows of text to evidence, through the compiled forward pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from flowjax.data.batching import Batch, Tokens, with_roles
from flowjax.data.packing import LanePlan, packed_batches
from flowjax.data.prompts import PromptStyle, Role
from flowjax.data.readers import Rows, open_rows
from flowjax.data.rows import Row, RowError, Status, field, read_answer, read_request
from flowjax.data.tokenizing import Answer
from flowjax.errors import DataError
from flowjax.evidence.answers import measure_answers
from flowjax.evidence.channels import Evidence
from flowjax.evidence.lanes import Lanes, lane_evidence, lane_states, watch
from flowjax.evidence.names import CHANNELS
from flowjax.flow.frames import Frames, fit_frames
from flowjax.flow.settings import FlowSettings
from flowjax.language_model import LanguageModel
from flowjax.models.blocks import KeysValues
from flowjax.models.host_memory import release_freed_memory
from flowjax.models.overlap import overlapped
from flowjax.models.sharding import replicate, shard_rows, to_host
from flowjax.progress import progress_bar
from flowjax.streaming import Advance, Numbered, stream_results

# Every channel of a usual chunk of long answers would be gigabytes.
_HELD_ROWS = 256
# A CPU skips masked keys. A fused kernel does not, so it gets narrow lanes, and many at once.
# A pass that keeps every block's streams takes fewer tokens.
_CPU_LANES = {
    "positionwise": LanePlan((2048, 3072, 4096), doubling=40_000),
    "streams": LanePlan((1024,)),
}
_ACCELERATOR_LANES = {
    "positionwise": LanePlan((512, 1024, 2048, 4096), stack=8192, doubling=12_000),
    "streams": LanePlan((512, 1024), stack=2048, doubling=12_000),
}
# So that no long answer dominates the calibration sample.
_CALIBRATION_POSITIONS_PER_ANSWER = 16


@dataclass(frozen=True)
class Reading:
    """A row with its evidence. An answer of n tokens has n + 1 monitored positions."""

    row: Row
    evidence: Evidence
    offsets: Int[np.ndarray, "token 2"]  # each answer token's characters
    status: ClassVar[Status] = Status.OK

    @property
    def signatures(self) -> Float[np.ndarray, "block position 10"]:
        return self.evidence["signatures"].swapaxes(0, 1)


@dataclass(frozen=True)
class Skipped:
    """A row that has no evidence, and why."""

    row: Row
    status: Status
    detail: str


class Encoded(NamedTuple):
    """A prompt and its answer."""

    tokens: Tokens
    roles: Tokens
    watched: Tokens
    offsets: Int[np.ndarray, "token 2"]


class Passed(NamedTuple):
    """A batch that has been through the model."""

    batch: Batch
    evidence: list[Evidence]  # for each placement
    cache: tuple[KeysValues, ...] | None


class Extractor:
    """Reads rows with one model, prompt style, set of flow settings and set of frames."""

    def __init__(
        self,
        model: LanguageModel,
        style: PromptStyle,
        settings: FlowSettings,
        frames: Frames | None = None,
    ) -> None:
        self.model, self.style, self.settings, self.frames = model, style, settings, frames

    def encode(self, row: Row) -> Encoded | Skipped:
        try:
            request, text = read_request(row), read_answer(row)
            prompt = self.model.encode_prompt(request, self.style, text)
            answer = self._stored_answer(row, text) or self.model.codec.encode_answer(
                text, self.style
            )
            if not answer.ids:
                raise RowError(Status.NO_ANSWER, "The answer has no tokens.")
            tokens = np.array(self.model.checked(prompt + answer.ids), np.int32)
            roles = np.full(len(tokens), Role.ANSWER, np.int32)
            roles[: len(prompt)] = self.model.codec.prompt_roles(
                request, self.style, tokens[: len(prompt)]
            )
        except RowError as error:
            return Skipped(row, error.status, str(error))
        return Encoded(tokens, roles, np.arange(len(prompt) - 1, len(tokens)), answer.offsets)

    def calibrate(self, rows: Sequence[Row], progress: bool = False) -> Frames:
        """Fit frames to a seeded sample of these rows' monitored positions."""
        random = np.random.default_rng(self.settings.seed)
        sample, room = [], self.settings.calibration_positions
        for index in random.permutation(len(rows)):
            if room and isinstance(encoded := self.encode(rows[index]), Encoded):
                chosen = random.permutation(encoded.watched)[
                    : min(room, _CALIBRATION_POSITIONS_PER_ANSWER)
                ]
                sample.append(encoded._replace(watched=chosen))
                room -= len(chosen)
        if not sample:
            raise DataError(
                "None of the rows has a question and an answer that the model can read."
            )

        decoder, parts = self.model.decoder, dict[int, np.ndarray]()
        with progress_bar("Calibrating frames", len(sample), progress) as bar:
            passes = self._run(sample, lambda lanes, *_: lane_states(decoder, lanes))
            for output, batch, places in passes:
                owners = (placement.sequence for placement in batch.placements)
                parts |= zip(owners, _by_placement(to_host(output), batch, places), strict=True)
                bar.update(len(places))
            states = np.concatenate([parts[index] for index in range(len(sample))]).swapaxes(0, 1)
            norms, states = decoder.boundary_norms(), replicate(states, self.model.mesh)
            return to_host(fit_frames(states, norms, decoder.unembedding, None, self.settings))

    def read(
        self, rows: Rows, progress: bool = False, skip: int = 0
    ) -> Iterator[Reading | Skipped]:
        """Each row after the first `skip` with every channel, in input order."""

        def process(chunk: Sequence[Numbered], advance: Advance) -> list[Reading | Skipped]:
            pairs = [(row, self.encode(row)) for _, row in chunk]
            results = dict(self.read_unordered(pairs, CHANNELS, advance))
            return [results[index] for index in range(len(chunk))]

        def refuse(row: Row, error: RowError) -> Skipped:
            return Skipped(row, error.status, str(error))

        steps = self.model, open_rows(rows), process, refuse
        return stream_results(*steps, "Reading", progress, skip, _HELD_ROWS)

    def read_unordered(
        self,
        pairs: Sequence[tuple[Row, Encoded | Skipped]],
        channels: tuple[str, ...],
        advance: Advance,
    ) -> Iterator[tuple[int, Reading | Skipped]]:
        """(index, result) for each row and its encoding, as its batch comes off the device."""
        usable = []
        for index, (_, item) in enumerate(pairs):
            if isinstance(item, Skipped):
                advance(1)
                yield index, item
            else:
                usable.append((index, item))

        for done in self.passes([item for _, item in usable], channels):
            for placement, evidence in zip(done.batch.placements, done.evidence, strict=True):
                index, item = usable[placement.sequence]
                yield index, reading(pairs[index][0], evidence, item.offsets)
            advance(len(done.evidence))

    def passes(
        self, items: Sequence[Encoded], channels: tuple[str, ...], keep_cache: bool = False
    ) -> Iterator[Passed]:
        """The items' evidence, batch by batch."""
        decoder, mesh, settings = self.model.decoder, self.model.mesh, self.settings
        frames, wide = replicate(self.frames, mesh), not settings.positionwise

        def program(lanes: Lanes, batch: Batch, places: list[Tokens]) -> tuple:
            output, cache = lane_evidence(decoder, frames, lanes, settings, channels, keep_cache)
            if not (wide and "signatures" in output):
                return output, cache, []
            given = output.pop("signatures"), batch, places, mesh
            return output, cache, measure_answers(decoder, frames, settings, *given)

        for (output, cache, measured), batch, places in self._run(items, program):
            evidence = _by_placement(to_host(output), batch, places)
            for signatures, owners in measured:
                for own, at in zip(to_host(signatures), owners, strict=True):
                    if at is not None:
                        evidence[at]["signatures"] = own[: len(places[at])].copy()
            if decoder.target.on_cpu:  # loading a new shape's program leaves hundreds of megabytes
                release_freed_memory()
            yield Passed(batch, evidence, cache)

    def batches(self, items: Sequence[Encoded]) -> Iterator[Batch]:
        model, shards = self.model, self.model.mesh.shape["data"]
        sequences = [with_roles(item.tokens, item.roles) for item in items]
        plans = _CPU_LANES if jax.default_backend() == "cpu" else _ACCELERATOR_LANES
        plan = plans["positionwise" if self.settings.positionwise else "streams"]
        return packed_batches(sequences, shards, model.batch_size, model.arch.rope_switch, plan)

    def _run(
        self, items: Sequence[Encoded], program: Callable[[Lanes, Batch, list[Tokens]], Any]
    ) -> Iterator[tuple[Any, Batch, list[Tokens]]]:
        """What `program` gives for each batch, the batch, and each placement's positions."""
        watched, mesh = [item.watched for item in items], self.model.mesh

        def start(batch: Batch) -> tuple[Any, Batch, list[Tokens]]:
            lanes, places = watch(batch, watched, not self.settings.positionwise)
            return program(shard_rows(lanes, mesh), batch, places), batch, places

        return overlapped(start, self.batches(items), mesh)

    def _stored_answer(self, row: Row, text: str) -> Answer | None:
        """The ids that this model generated, while they still decode to the answer."""
        ids, vocab = field(row, "answer_ids"), self.model.arch.vocab
        if (
            isinstance(ids, list)
            and len(ids) <= self.model.arch.max_positions
            and all(type(token) is int and 0 <= token < vocab for token in ids)
            and field(row, "answer_model") == self.model.fingerprint(self.style).model
        ):
            return self.model.codec.locate(ids, text)
        return None


def _by_placement(output: Any, batch: Batch, places: list[Tokens]) -> list[Any]:
    """Each placement's own positions of a pytree of arrays shaped [lane, position, ...]."""
    leaves, structure = jax.tree.flatten(output)
    return [
        jax.tree.unflatten(structure, [leaf[placement.lane, columns] for leaf in leaves])
        for placement, columns in zip(batch.placements, places, strict=True)
    ]


def reading(row: Row, evidence: Evidence, offsets: np.ndarray) -> Reading | Skipped:
    if all(np.isfinite(values).all() for values in evidence.values()):
        return Reading(row, evidence, offsets)
    return Skipped(row, Status.NOT_FINITE, "The model's states overflowed or hold NaN.")
