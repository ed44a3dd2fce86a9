"""What a detector is made of, and the folder that holds it."""

import hashlib
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowjax.config import with_fields
from flowjax.data.folders import ManifestFolder
from flowjax.evaluation.baselines import Probes
from flowjax.recipe import Recipe
from flowjax.validator import storage
from flowjax.validator.calibration import Calibration
from flowjax.validator.settings import ValidatorSettings
from flowjax.validator.validator import Validator

FORMAT_VERSION = 1


def detector_folder(path: str | os.PathLike[str]) -> ManifestFolder:
    return ManifestFolder(path, "detector", FORMAT_VERSION)


@dataclass(eq=False)
class Parts:
    recipe: Recipe
    validator: Validator
    calibration: Calibration
    probes: Probes
    seen: np.ndarray  # digests of the prompts that it was fitted on
    card: dict[str, Any]

    @classmethod
    def read(cls, folder: ManifestFolder) -> "Parts":
        with folder.read() as (fields, payload):
            arrays = storage.load_arrays(payload / "checkpoint")
            settings = with_fields(ValidatorSettings(), fields["validator"])
            weights = storage.section(arrays, "validator")
            return cls(
                Recipe.restore(fields, storage.section(arrays, "frames")),
                storage.restore_validator(fields["blocks"], settings, weights),
                Calibration.restore(fields["calibration"]),
                Probes.restore(storage.section(arrays, "probes")),
                arrays["seen"],
                fields["card"],
            )

    def write(self, folder: ManifestFolder) -> None:
        """The caller holds the folder's lock."""

        def fill(payload: Path) -> dict[str, Any]:
            storage.save_arrays(payload / "checkpoint", self._arrays())
            return self._fields() | {"card": self.card}

        folder.write(fill)

    def identity(self) -> list[Any]:
        """Changes whenever a verdict could."""
        hashed = hashlib.sha256()
        for _, values in sorted(self._arrays().items()):
            hashed.update(values.tobytes())
        return [self._fields(), hashed.hexdigest()]

    def _fields(self) -> dict[str, Any]:
        return self.recipe.fields() | {
            "blocks": self.validator.blocks,
            "validator": asdict(self.validator.settings),
            "calibration": self.calibration.fields(),
        }

    def _arrays(self) -> dict[str, np.ndarray]:
        sections = {
            "frames": self.recipe.arrays(),
            "validator": storage.validator_arrays(self.validator),
            "probes": self.probes.arrays(),
        }
        named = {f"{name}-{key}": a for name, part in sections.items() for key, a in part.items()}
        return named | {"seen": self.seen}
