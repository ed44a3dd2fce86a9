"""Has a model write its own answers to rows of text."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from flowjax.data.batching import chunks
from flowjax.data.outputs import with_answer
from flowjax.data.prompts import PromptStyle
from flowjax.data.readers import Rows, open_rows
from flowjax.data.rows import Row, RowError, Status, field, read_request
from flowjax.decoding.sampling import Sampling
from flowjax.decoding.scheduler import Job, Scheduler
from flowjax.errors import ConfigError
from flowjax.language_model import LanguageModel, ModelLike, open_model
from flowjax.models.sharding import MeshLike
from flowjax.progress import progress_bar

# The pool drains at the end of each chunk, so chunks are large.
_CHUNK_ROWS = 4096


def generate_answers(rows: Rows, model: ModelLike, **options: Any) -> list[dict[str, Any]]:
    """Each row with the model's answer, in input order. `options` are those of `iter_answers`."""
    return list(iter_answers(rows, model, **options))


def iter_answers(
    rows: Rows,
    model: ModelLike,
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    repetition_penalty: float | None = None,
    seed: int = 0,
    prompt: PromptStyle = "auto",
    dtype: str | None = None,
    mesh: MeshLike = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> Iterator[dict[str, Any]]:
    """Stream each row with the model's answer, in input order.

    Decoding is greedy unless `temperature` is above 0. As in `transformers`, the repetition
    penalty defaults to the one that the model ships with.
    """
    if max_new_tokens < 1:
        raise ConfigError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
    source, count = open_rows(rows, pairs=False)
    model = open_model(model, dtype, mesh, batch_size)
    if repetition_penalty is None:
        repetition_penalty = model.generation_config.get("repetition_penalty") or 1.0
    sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
    style = model.codec.resolve(prompt)
    settings = {
        "model": model.name,
        "prompt": style,
        "max_new_tokens": max_new_tokens,
        "seed": seed,
    }
    provenance = {
        "answer_model": model.fingerprint(style).model,
        "generation": settings | asdict(sampling) | {"dtype": model.dtype.name},
    }

    def plan(number: int, row: Row) -> Job | RowError:
        try:
            ids = model.encode_prompt(read_request(row), style)
            limit = min(len(ids) + max_new_tokens, model.arch.max_positions)
            if limit == len(ids):
                raise model.too_long(f"{len(ids)} tokens before its answer")
            return Job(np.array(ids, np.int32), limit, _row_key(seed, field(row, "id"), number))
        except RowError as error:
            return error

    scheduler = Scheduler(model.decoder, model.mesh, model.stop_ids, sampling, model.batch_size)
    with progress_bar("Generating", count, progress) as bar:
        for chunk in chunks(enumerate(source), _CHUNK_ROWS):
            plans = [plan(number, row) for number, row in chunk]
            jobs = [job for job in plans if isinstance(job, Job)]
            bar.update(len(plans) - len(jobs))
            finished = iter(scheduler.run(jobs, bar.update))
            for (_, row), job in zip(chunk, plans, strict=True):
                if isinstance(job, RowError):
                    fields = _unanswered(job.status, str(job))
                else:
                    fields = _answered(model, next(finished), len(job.tokens), max_new_tokens)
                yield with_answer(row, fields | provenance)


def _row_key(seed: int, row_id: Any, number: int) -> np.ndarray:
    """A row with no id is known by its place in the input."""
    name = f"{seed} row {number}" if row_id is None else f"{seed} id {row_id}"
    return np.frombuffer(hashlib.sha256(name.encode(errors="replace")).digest()[:8], "<u4")


def _answered(model: LanguageModel, job: Job, prompt_length: int, budget: int) -> dict[str, Any]:
    if job.overflowed:
        return _unanswered(Status.NOT_FINITE, "The model's logits overflowed or hold NaN.")
    ids = job.tokens[prompt_length : len(job.tokens) - job.stopped].tolist()
    ran_out = "max_new_tokens" if len(ids) == budget else "context_full"
    return {
        "status": Status.OK.value,
        "answer": model.codec.decode(ids),
        "answer_ids": ids,
        "stop_reason": "stop_token" if job.stopped else ran_out,
    }


def _unanswered(status: Status, detail: str) -> dict[str, Any]:
    nothing = dict.fromkeys(["answer", "answer_ids", "stop_reason"])
    return {"status": status.value, "status_detail": detail, **nothing}
