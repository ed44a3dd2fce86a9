"""A model with its decoding settings: from a row to a job, and from a finished job to an answer."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from flowjax.data.batching import Tokens
from flowjax.data.prompts import PromptStyle
from flowjax.data.rows import Row, RowError, Status, field, read_request
from flowjax.decoding.pool import Job
from flowjax.decoding.riders import Rider
from flowjax.decoding.sampling import Sampling
from flowjax.decoding.scheduler import Scheduler
from flowjax.errors import ConfigError
from flowjax.language_model import LanguageModel


class Written(NamedTuple):
    ids: list[int]  # without the stop token
    text: str
    stop_reason: str | None  # None for an answer that came from elsewhere


class Author:
    """Decoding is greedy unless `temperature` is above 0.

    As in `transformers`, the repetition penalty defaults to the one that the model ships with.
    """

    def __init__(
        self,
        model: LanguageModel,
        prompt: PromptStyle = "auto",
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float | None = None,
        seed: int = 0,
    ) -> None:
        if max_new_tokens < 1:
            raise ConfigError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        if repetition_penalty is None:
            repetition_penalty = model.generation_config.get("repetition_penalty") or 1.0
        self.model, self.style = model, model.codec.resolve(prompt)
        self.max_new_tokens, self.seed = max_new_tokens, seed
        self.sampling = Sampling(temperature, top_k, top_p, repetition_penalty)

    def scheduler(self, riders: Sequence[Rider] = ()) -> Scheduler:
        model = self.model
        return Scheduler(
            model.decoder, model.mesh, model.stop_ids, self.sampling, model.batch_size, riders
        )

    def job(self, number: int, row: Row) -> Job | RowError:
        try:
            ids = self.model.encode_prompt(read_request(row), self.style)
            limit = self.limit(len(ids), self.max_new_tokens)
            if limit == len(ids):
                raise self.model.too_long(f"{len(ids)} tokens before its answer")
            return Job(np.array(ids, np.int32), limit, self.key(number, row))
        except RowError as error:
            return error

    def limit(self, prompt_length: int, budget: int) -> int:
        return min(prompt_length + budget, self.model.arch.max_positions)

    def key(self, number: int, row: Row) -> Tokens:
        """A row with no id is known by its place in the input."""
        row_id = field(row, "id")
        name = f"{self.seed} row {number}" if row_id is None else f"{self.seed} id {row_id}"
        return np.frombuffer(hashlib.sha256(name.encode(errors="replace")).digest()[:8], "<u4")

    def written(self, job: Job, prompt_length: int, budget: int) -> Written | RowError:
        """The answer in a finished job. Tokens past the `budget` were decoded only to read it."""
        if job.overflowed:
            return RowError(Status.NOT_FINITE, "The model's logits overflowed or hold NaN.")
        limit = self.limit(prompt_length, budget)
        stopped = job.stopped and len(job.tokens) <= limit
        ids = job.tokens[prompt_length : min(len(job.tokens) - stopped, limit)].tolist()
        ran_out = "max_new_tokens" if len(ids) == budget else "context_full"
        return Written(ids, self.model.codec.decode(ids), "stop_token" if stopped else ran_out)

    def fields(self, outcome: Written | RowError, budget: int | None = None) -> dict[str, Any]:
        """What an output row says of its answer."""
        if isinstance(outcome, RowError):
            nothing = dict.fromkeys(["answer", "answer_ids", "stop_reason"])
            answer = {"status": outcome.status.value, "status_detail": str(outcome), **nothing}
        else:
            answer = {
                "status": Status.OK.value,
                "answer": outcome.text,
                "answer_ids": outcome.ids,
                "stop_reason": outcome.stop_reason,
            }
        settings = {
            "model": self.model.name,
            "prompt": self.style,
            "max_new_tokens": budget or self.max_new_tokens,
            "seed": self.seed,
        }
        return answer | {
            "answer_model": self.model.fingerprint(self.style).model,
            "generation": settings | asdict(self.sampling) | {"dtype": self.model.dtype.name},
        }
