"""Picks out the rows that a detector can learn from, and gives each its split."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from flowjax.data.labels import Label, read_label
from flowjax.data.rows import Row, RowError, read_answer, read_request
from flowjax.data.splits import source_keys, split_sources
from flowjax.errors import DataError

_LEAST_CALIBRATION_ROWS = 10


class Example(NamedTuple):
    row_number: int  # zero-based, among all rows
    label: Label
    source: str
    split: str


def labelled_examples(
    rows: Sequence[Row], test_share: float = 0.2, validation_share: float = 0.2, seed: int = 0
) -> list[Example]:
    """The rows that have a question, an answer and a label. A malformed label is an error."""
    labels = {}
    for number, row in enumerate(rows):
        try:
            read_request(row), read_answer(row)
            if label := read_label(row):
                labels[number] = label
        except RowError:
            continue
        except DataError as error:
            raise DataError(f"Row {number + 1}: {error}") from error
    if not labels:
        return []
    kept = [rows[number] for number in labels]
    sources = source_keys(kept)
    values = [label.value for label in labels.values()]
    splits = split_sources(kept, sources, values, test_share, validation_share, seed)
    return [
        Example(*fields) for fields in zip(labels, labels.values(), sources, splits, strict=True)
    ]


def require_calibration_rows(labels: Sequence[int]) -> None:
    if min(sum(labels), len(labels) - sum(labels)) < _LEAST_CALIBRATION_ROWS:
        raise DataError(
            f"Too few rows: calibration needs at least {_LEAST_CALIBRATION_ROWS} hallucinated and "
            f"as many clean answers, but has {sum(labels)} and {len(labels) - sum(labels)}."
        )


def require_both_classes(
    examples: Sequence[Example], unused: Mapping[str, int] | None = None
) -> None:
    """Refuse data from which no detector can be fitted and chosen."""
    note = f" Rows that could not be used: {dict(unused)}." if unused else ""
    if not examples:
        raise DataError(
            f"No usable row has a question, an answer and a label (1 = hallucinated).{note}"
        )
    labels = [example.label.value for example in examples if example.split != "test"]
    if len({example.label.value for example in examples}) == 1:
        raise DataError(
            f"All {len(examples)} labelled rows are of one class ({examples[0].label.value}); "
            f"training needs both hallucinated (1) and clean (0) answers.{note}"
        )
    for split in ("train", "validation"):
        if {example.label.value for example in examples if example.split == split} != {0, 1}:
            sources = len({example.source for example in examples})
            raise DataError(
                f"Too few rows: the {split} split lacks hallucinated or clean answers. There are "
                f"{len(examples)} labelled rows from {sources} distinct questions or sources, "
                f"with {sum(labels)} hallucinated outside the test split; aim for hundreds.{note}"
            )
