"""A decoder with its tokenizer, placed on a mesh: what the text-level API runs."""

import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from flowjax.data.prompts import PromptStyle
from flowjax.data.rows import Request, RowError, Status
from flowjax.data.tokenizing import TextCodec
from flowjax.errors import ConfigError, ModelError
from flowjax.fingerprints import Fingerprint, fingerprint
from flowjax.models.checkpoint import Checkpoint
from flowjax.models.configs import parse_config
from flowjax.models.decoder import Decoder
from flowjax.models.loading import load_weights, stored_shapes, weight_dtype
from flowjax.models.sharding import MeshLike, make_mesh

# No tokenizer averages this many characters a token, so longer text need not be tokenised.
_CHARACTERS_PER_TOKEN = 64


class LanguageModel:
    """A model by hub name or folder, ready for text.

    `dtype` defaults to bfloat16 where the hardware multiplies it natively, else float32. `mesh`
    defaults to all devices. `batch_size` is an upper limit on the rows that run at once.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        mesh: MeshLike = None,
        batch_size: int | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {batch_size}.")
        self.batch_size, self.dtype = batch_size, weight_dtype(dtype or _fastest_dtype())
        self.checkpoint = Checkpoint(name_or_folder)
        self.name, self.arch = self.checkpoint.name, parse_config(self.checkpoint.config)
        size = sum(map(math.prod, stored_shapes(self.arch).values())) * self.dtype.itemsize
        self.mesh = make_mesh(mesh, size)
        template = self.checkpoint.read_json("chat_template.json").get("chat_template")
        self.codec = TextCodec(self.checkpoint.folder, template)
        self._fingerprints: dict[PromptStyle, Fingerprint] = {}

    @cached_property
    def decoder(self) -> Decoder:
        """Loaded on first use, so that every cheap check comes first."""
        return load_weights(self.checkpoint, self.dtype, self.mesh)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.checkpoint.read_json("generation_config.json")

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every id that any of the model's files, or its chat template, ends an answer with."""
        config = self.checkpoint.config
        sources = (self.generation_config, config, config.get("text_config", {}))
        named = [source.get("eos_token_id") for source in sources]
        named += [self.codec.tokenizer.eos_token_id, self.codec.end_of_turn]
        lists = (ids if isinstance(ids, list) else [ids] for ids in named if ids is not None)
        return sorted({token for ids in lists for token in ids})

    def fingerprint(self, style: PromptStyle) -> Fingerprint:
        if style not in self._fingerprints:
            self._fingerprints[style] = fingerprint(self.checkpoint, self.arch, self.codec, style)
        return self._fingerprints[style]

    def identity(self, style: PromptStyle) -> list[Any]:
        """All about the model that a run's output depends on, beyond rounding."""
        fingerprint = self.fingerprint(self.codec.resolve(style))
        return [fingerprint, self.dtype.name, self.stop_ids, self.generation_config]

    def encode_prompt(self, request: Request, style: PromptStyle, answer: str = "") -> list[int]:
        """The prompt's ids. An `answer` counts towards the quick refusal of a huge row."""
        texts = [request.question, request.context, answer, *(text for _, text in request.history)]
        if (size := sum(map(len, texts))) > _CHARACTERS_PER_TOKEN * self.arch.max_positions:
            raise self.too_long(f"{size} characters")
        return self.checked(self.codec.encode_prompt(request, style))

    def checked(self, ids: list[int]) -> list[int]:
        """These ids, if the model can take them."""
        if len(ids) > self.arch.max_positions:
            raise self.too_long(f"{len(ids)} tokens")
        if not ids:
            raise RowError(Status.NO_QUESTION, "The prompt has no tokens.")
        if max(ids) >= self.arch.vocab:
            raise ModelError(
                f"The tokenizer of {self.name} gives id {max(ids)}, but the model has only "
                f"{self.arch.vocab} tokens."
            )
        return ids

    def too_long(self, size: str) -> RowError:
        limit = self.arch.max_positions
        return RowError(Status.TOO_LONG, f"The row has {size}; the model holds {limit} tokens.")


ModelLike = LanguageModel | str | os.PathLike[str]


def open_model(
    model: ModelLike, dtype: str | None = None, mesh: MeshLike = None, batch_size: int | None = None
) -> LanguageModel:
    if not isinstance(model, LanguageModel):
        return LanguageModel(model, dtype=dtype, mesh=mesh, batch_size=batch_size)
    if (dtype, mesh, batch_size) != (None, None, None):
        raise ConfigError("Give dtype, mesh and batch_size to the LanguageModel when you make it.")
    return model


def _fastest_dtype() -> str:
    if jax.default_backend() != "cpu":
        return "bfloat16"
    cpu = Path("/proc/cpuinfo")
    return "bfloat16" if cpu.is_file() and "_bf16" in cpu.read_text() else "float32"
