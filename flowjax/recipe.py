"""How signatures were made. A detector and a signature store each carry one."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax
import numpy as np

from flowjax.config import Config, with_fields
from flowjax.data.prompts import PromptStyle
from flowjax.data.rows import Row
from flowjax.extraction import Extractor
from flowjax.fingerprints import Fingerprint
from flowjax.flow.frames import Frames
from flowjax.flow.settings import FlowSettings
from flowjax.language_model import LanguageModel


@dataclass(frozen=True, eq=False)
class Recipe:
    model: str
    fingerprint: Fingerprint
    prompt: PromptStyle
    flow: FlowSettings
    frames: Frames | None  # None where each answer gets its own

    @classmethod
    def calibrate(
        cls, model: LanguageModel, config: Config, rows: Sequence[Row], progress: bool
    ) -> "Recipe":
        style, frames = model.codec.resolve(config.prompt), None
        if config.flow.scope == "calibrated":
            frames = Extractor(model, style, config.flow).calibrate(rows, progress)
        return cls(model.name, model.fingerprint(style), style, config.flow, frames)

    @classmethod
    def restore(cls, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "Recipe":
        return cls(
            fields["model"],
            Fingerprint(**fields["fingerprint"]),
            fields["prompt"],
            with_fields(FlowSettings(), fields["flow"]),
            Frames(**arrays) if arrays else None,  # type: ignore[arg-type]
        )

    def fields(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "fingerprint": self.fingerprint._asdict(),
            "prompt": self.prompt,
            "flow": asdict(self.flow),
        }

    def arrays(self) -> dict[str, np.ndarray]:
        parts = self.frames._asdict() if self.frames else {}
        return {name: np.asarray(part) for name, part in parts.items() if part is not None}

    def matches(self, other: "Recipe") -> bool:
        """Whether signatures made by the two can be mixed."""
        same = (self.fingerprint, self.flow) == (other.fingerprint, other.flow)
        return same and jax.tree.all(jax.tree.map(np.array_equal, self.frames, other.frames))

    def extractor(self, model: LanguageModel) -> Extractor:
        """Refuses any model but the recipe's own, wherever that now lives."""
        usable = self.prompt if model.codec.tokenizer.chat_template else "plain"
        self.fingerprint.require(model.fingerprint(usable), self.model, model.name)
        return Extractor(model, self.prompt, self.flow, self.frames)
