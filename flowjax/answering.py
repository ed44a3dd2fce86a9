"""Has a model write its own answers to rows of text."""

from collections.abc import Iterator, Sequence
from typing import Any

from flowjax.author import Author
from flowjax.data.outputs import with_answer
from flowjax.data.prompts import PromptStyle
from flowjax.data.readers import Rows, open_rows
from flowjax.data.rows import Row, RowError
from flowjax.decoding.pool import Job
from flowjax.language_model import ModelLike, open_model
from flowjax.models.sharding import MeshLike
from flowjax.streaming import Advance, Numbered, in_halves, stream_results


def generate_answers(rows: Rows, model: ModelLike, **options: Any) -> list[dict[str, Any]]:
    """Each row with the model's answer, in input order. `options` are those of `iter_answers`."""
    return list(iter_answers(rows, model, **options))


def iter_answers(
    rows: Rows,
    model: ModelLike,
    *,
    prompt: PromptStyle = "auto",
    dtype: str | None = None,
    mesh: MeshLike = None,
    batch_size: int | None = None,
    progress: bool = False,
    skip: int = 0,
    **decoding: Any,
) -> Iterator[dict[str, Any]]:
    """Stream each row after the first `skip` with the model's answer, in input order.

    `decoding` takes `max_new_tokens`, `temperature`, `top_k`, `top_p`, `repetition_penalty`
    and `seed`.
    """
    opened = open_rows(rows, pairs=False)
    author = Author(open_model(model, dtype, mesh, batch_size), prompt, **decoding)

    def answer(chunk: Sequence[Numbered], advance: Advance) -> list[dict[str, Any]]:
        plans = [author.job(number, row) for number, row in chunk]
        finished = iter(author.scheduler().run([p for p in plans if isinstance(p, Job)], advance))
        outcomes = [
            author.written(next(finished), len(plan.tokens), author.max_new_tokens)
            if isinstance(plan, Job)
            else plan
            for plan in plans
        ]
        return [with_answer(r, author.fields(o)) for (_, r), o in zip(chunk, outcomes, strict=True)]

    def refuse(row: Row, error: RowError) -> dict[str, Any]:
        return with_answer(row, author.fields(error))

    steps = in_halves(author.model, answer), refuse
    return stream_results(author.model, opened, *steps, "Generating", progress, skip)
