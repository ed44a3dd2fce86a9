"""From rows of text to flow signatures, through the compiled forward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from flowjax.data.batching import (
    LANE_TOKENS,
    Batch,
    Tokens,
    chunks,
    packed_batches,
    padded_batches,
    round_up,
)
from flowjax.data.prompts import PromptStyle
from flowjax.data.rows import Row, RowError, Status, field, read_answer, read_request
from flowjax.data.tokenizing import Answer
from flowjax.errors import DataError
from flowjax.flow.frames import Frames, fit_frames
from flowjax.flow.monitor import Monitor
from flowjax.flow.settings import FlowSettings
from flowjax.flow.signatures import flow_signatures, signatures_from_views
from flowjax.language_model import LanguageModel
from flowjax.models.decoder import Decoder
from flowjax.models.layout import Layout
from flowjax.models.sharding import replicate, shard_rows, to_host
from flowjax.progress import progress_bar

# Rows are read, packed and given back this many at a time, which keeps memory flat.
CHUNK_ROWS = 1024
# So that no long answer dominates the calibration sample.
_CALIBRATION_POSITIONS_PER_ANSWER = 16


@dataclass(frozen=True)
class Reading:
    """A row with its signatures. An answer of n tokens has n + 1 monitored positions."""

    row: Row
    signatures: Float[np.ndarray, "block position 10"]
    offsets: Int[np.ndarray, "token 2"]  # each answer token's characters
    status: ClassVar[Status] = Status.OK


@dataclass(frozen=True)
class Skipped:
    """A row that has no signatures, and why."""

    row: Row
    status: Status
    detail: str


class Lanes(NamedTuple):
    """A batch on the device, with the slots whose states are monitored."""

    ids: Int[Array, "lane slot"]
    layout: Layout
    watched: Int[Array, "lane position"]
    valid: Bool[Array, "lane position"]


class _Encoded(NamedTuple):
    tokens: Tokens
    watched: Tokens
    offsets: Int[np.ndarray, "token 2"]


@partial(jax.jit, static_argnames="settings")
def lane_signatures(
    model: Decoder, frames: Frames | None, lanes: Lanes, settings: FlowSettings
) -> Float[Array, "lane block position 10"]:
    """The audit step. With no `frames`, each lane holds one answer and gets its own."""
    norms, pick = model.boundary_norms(), partial(_pick, lanes.watched)
    if frames is None:
        run = model.run(lanes.ids, lanes.layout, observe=lambda _, *wide: tuple(map(pick, wide)))
        states, attention, mlp = (jnp.stack(parts, 1) for parts in zip(*run.observed, strict=True))

        def one_answer(states: Array, attention: Array, mlp: Array, valid: Array) -> Array:
            own = fit_frames(states, norms, model.unembedding, valid, settings)
            return flow_signatures(states, attention, mlp, norms, own, valid, settings)

        states = jnp.concatenate([states, pick(run.final)[:, None]], axis=1)
        return jax.vmap(one_answer)(states, attention, mlp, lanes.valid)

    monitor = Monitor(norms, frames, settings)

    def observe(block: int, *wide: Array) -> tuple:
        return jax.vmap(partial(monitor.block, block))(*map(pick, wide))

    run = model.run(lanes.ids, lanes.layout, observe=observe)
    last = monitor.boundary(model.arch.blocks, pick(run.final))
    return jax.vmap(partial(signatures_from_views, monitor))(run.observed, last, lanes.valid)


@jax.jit
def _lane_states(model: Decoder, lanes: Lanes) -> Float[Array, "lane boundary position dim"]:
    run = model.run(lanes.ids, lanes.layout, observe=lambda _, h, *__: _pick(lanes.watched, h))
    return jnp.stack([*run.observed, _pick(lanes.watched, run.final)], axis=1)


def _pick(watched: Int[Array, "lane position"], stream: Array) -> Float[Array, "lane position dim"]:
    return jnp.take_along_axis(stream, watched[..., None], axis=1, mode="promise_in_bounds")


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

    def encode(self, row: Row) -> _Encoded | Skipped:
        try:
            request, text = read_request(row), read_answer(row)
            prompt = self.model.encode_prompt(request, self.style, text)
            answer = self._stored_answer(row, text) or self.model.codec.encode_answer(
                text, self.style
            )
            if not answer.ids:
                raise RowError(Status.NO_ANSWER, "The answer has no tokens.")
            tokens = np.array(self.model.checked(prompt + answer.ids), np.int32)
        except RowError as error:
            return Skipped(row, error.status, str(error))
        return _Encoded(tokens, np.arange(len(prompt) - 1, len(tokens)), answer.offsets)

    def calibrate(self, rows: Sequence[Row], progress: bool = False) -> Frames:
        """Fit frames to a seeded sample of these rows' monitored positions."""
        random = np.random.default_rng(self.settings.seed)
        sample, room = [], self.settings.calibration_positions
        for index in random.permutation(len(rows)):
            if room and isinstance(encoded := self.encode(rows[index]), _Encoded):
                chosen = random.permutation(encoded.watched)[
                    : min(room, _CALIBRATION_POSITIONS_PER_ANSWER)
                ]
                sample.append(encoded._replace(watched=chosen))
                room -= len(chosen)
        if not sample:
            raise DataError(
                "None of the rows has a question and an answer that the model can read."
            )

        decoder = self.model.decoder
        with progress_bar("Calibrating frames", len(sample), progress) as bar:
            parts = self._run(sample, partial(_lane_states, decoder), True, bar.update)
            states = replicate(np.concatenate(parts, axis=1), self.model.mesh)
            fitted = fit_frames(
                states, decoder.boundary_norms(), decoder.unembedding, None, self.settings
            )
            return to_host(fitted)

    def read(
        self, rows: Iterable[Row], advance: Callable[[int], object] = lambda _: None
    ) -> Iterator[list[Reading | Skipped]]:
        """Chunks of results, in input order."""
        frames = replicate(self.frames, self.model.mesh)

        def program(lanes: Lanes) -> Array:
            return lane_signatures(self.model.decoder, frames, lanes, self.settings)

        for chunk in chunks(rows, CHUNK_ROWS):
            encoded = [self.encode(row) for row in chunk]
            usable = [item for item in encoded if isinstance(item, _Encoded)]
            advance(len(chunk) - len(usable))
            grids = iter(self._run(usable, program, self.settings.positionwise, advance))
            yield [
                item if isinstance(item, Skipped) else _reading(row, next(grids), item.offsets)
                for row, item in zip(chunk, encoded, strict=True)
            ]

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

    def _run(
        self,
        items: Sequence[_Encoded],
        program: Callable[[Lanes], Array],
        packed: bool,
        advance: Callable[[int], object],
    ) -> list[np.ndarray]:
        """For each item, what `program` gives at its watched positions."""
        model, sequences = self.model, [item.tokens for item in items]
        shards = model.mesh.shape["data"]
        if packed:
            batches = packed_batches(sequences, shards, model.batch_size, model.arch.rope_switch)
        else:
            sizes = [_own_size(len(item.watched)) for item in items]
            # On a CPU one answer's readout fills the cores, and an empty lane is pure waste.
            tokens = 1 if jax.default_backend() == "cpu" else LANE_TOKENS // 4
            batches = padded_batches(sequences, sizes, shards, model.batch_size, tokens)

        results: dict[int, np.ndarray] = {}

        def collect(output: Array, places: list[tuple[int, int, Tokens]]) -> None:
            values = to_host(output)
            results.update({item: values[lane][:, columns] for item, lane, columns in places})
            advance(len(places))

        running = None
        for batch in batches:
            lanes, places = _watch(batch, items, packed)
            # Started before the last one is collected, so that the device never waits.
            finished, running = running, (program(shard_rows(lanes, model.mesh)), places)
            if finished:
                collect(*finished)
        if running:
            collect(*running)
        return [results[index] for index in range(len(items))]


def _own_size(positions: int) -> int:
    return round_up(positions, 8)


def _watch(
    batch: Batch, items: Sequence[_Encoded], packed: bool
) -> tuple[Lanes, list[tuple[int, int, Tokens]]]:
    """The batch with its watched slots, and (item, lane, columns of the output) for each row."""
    marked = np.zeros(batch.ids.shape, bool)
    for item, lane, slots in batch.placements:
        marked[lane, slots[items[item].watched]] = True
    counts, width = marked.sum(axis=1), len(marked[0])
    size = round_up(counts.max(), width // 4, 4) if packed else min(_own_size(counts.max()), width)
    watched = np.argsort(~marked, axis=1, kind="stable")[:, :size].astype(np.int32)
    columns = marked.cumsum(axis=1) - 1
    places = [
        (item, lane, columns[lane, slots[items[item].watched]])
        for item, lane, slots in batch.placements
    ]
    valid = np.arange(size) < counts[:, None]
    return Lanes._make((batch.ids, Layout.from_batch(batch), watched, valid)), places


def _reading(row: Row, signatures: np.ndarray, offsets: np.ndarray) -> Reading | Skipped:
    if np.isfinite(signatures).all():
        return Reading(row, signatures, offsets)
    return Skipped(row, Status.NOT_FINITE, "The model's states overflowed or hold NaN.")
