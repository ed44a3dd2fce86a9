"""Reads rows with a model, and judges them with a validator and its calibration."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flowjax.data.outputs import with_verdict
from flowjax.data.rows import Row, RowError, read_answer, read_request
from flowjax.extraction import Encoded, Extractor, Reading, Skipped
from flowjax.streaming import Advance, Numbered
from flowjax.validator.calibration import Calibration, answer_kind
from flowjax.validator.scoring import Scored, score_answers
from flowjax.validator.validator import Validator
from flowjax.verdicts import Offsets, no_verdict, verdict

# Evidence is scored, and let go, whenever this many positions have gathered.
_HELD_POSITIONS = 4096


class Assessed(NamedTuple):
    """An answer that the validator has scored."""

    answer: str
    offsets: Offsets
    scored: Scored
    kind: str

    @classmethod
    def of(cls, item: Reading, scored: Scored) -> "Assessed":
        return cls(read_answer(item.row), item.offsets, scored, kind_of(item))


def kind_of(item: Reading) -> str:
    return answer_kind(read_request(item.row).task, len(item.offsets))


def held_batches(items: Iterable[tuple[Any, Reading]]) -> Iterator[list[tuple[Any, Reading]]]:
    batch, positions = [], 0
    for item in items:
        batch.append(item)
        if (positions := positions + len(item[1].offsets)) >= _HELD_POSITIONS:
            yield batch
            batch, positions = [], 0
    if batch:
        yield batch


@dataclass(frozen=True)
class Auditor:
    extractor: Extractor
    validator: Validator
    calibration: Calibration
    _prepared: dict[int, Encoded | Skipped] = field(default_factory=dict)  # by row number

    def prepare(self, item: Numbered) -> None:
        """Tokenises a row ahead of its audit."""
        self._prepared[item[0]] = self.extractor.encode(item[1])

    def audit(self, chunk: Sequence[Numbered], advance: Advance) -> list[dict[str, Any]]:
        for item in (item for item in chunk if item[0] not in self._prepared):
            self.prepare(item)
        pairs = [(row, self._prepared.pop(number)) for number, row in chunk]
        fields = {index: self.fields(result) for index, result in self._assessed(pairs, advance)}
        return [with_verdict(row, fields[index]) for index, (_, row) in enumerate(chunk)]

    def assess(self, rows: Sequence[Row]) -> list[Assessed | RowError]:
        pairs = [(row, self.extractor.encode(row)) for row in rows]
        results = dict(self._assessed(pairs, lambda _: None))
        return [results[index] for index in range(len(rows))]

    def _assessed(
        self, pairs: Sequence[tuple[Row, Encoded | Skipped]], advance: Advance
    ) -> Iterator[tuple[int, Assessed | RowError]]:
        """In the order in which the device finishes them."""
        skipped: list[tuple[int, RowError]] = []

        def readings() -> Iterator[tuple[int, Reading]]:
            channels = self.validator.channels
            for index, item in self.extractor.read_unordered(pairs, channels, advance):
                if isinstance(item, Skipped):
                    skipped.append((index, RowError(item.status, item.detail)))
                else:
                    yield index, item

        for batch in held_batches(readings()):
            evidence = [item.evidence for _, item in batch]
            scores = score_answers(self.validator, evidence, self.extractor.model.mesh)
            for (index, item), scored in zip(batch, scores, strict=True):
                yield index, Assessed.of(item, scored)
        yield from skipped

    def fields(self, result: Assessed | RowError) -> dict[str, Any]:
        if isinstance(result, RowError):
            return no_verdict(result.status, str(result))
        return verdict(*result, self.calibration)

    def refuse(self, row: Row, error: RowError) -> dict[str, Any]:
        return with_verdict(row, self.fields(error))
