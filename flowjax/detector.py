"""A trained detector: audits rows of text, and lives in one folder."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax

from flowjax.bundled import DETECTOR
from flowjax.config import with_fields
from flowjax.data.outputs import with_verdict
from flowjax.data.readers import Rows, open_rows
from flowjax.data.writing import ManifestFolder
from flowjax.extraction import Extractor, Reading
from flowjax.language_model import ModelLike, open_model
from flowjax.models.sharding import MeshLike
from flowjax.progress import progress_bar
from flowjax.recipe import Recipe
from flowjax.validator import storage
from flowjax.validator.networks import Validator
from flowjax.validator.scoring import score_grids
from flowjax.validator.settings import ValidatorSettings
from flowjax.verdicts import no_verdict, verdict

FORMAT_VERSION = 1


def detector_folder(path: str | os.PathLike[str]) -> ManifestFolder:
    return ManifestFolder(path, "detector", FORMAT_VERSION)


class Detector:
    """Flags answers whose `score` reaches `threshold`. The `card` says how it was trained."""

    def __init__(
        self, recipe: Recipe, validator: Validator, threshold: float, card: dict[str, Any]
    ) -> None:
        self.recipe, self.validator, self.threshold, self.card = recipe, validator, threshold, card
        self._extractor: Extractor | None = None

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | None = None,
        *,
        model: ModelLike | None = None,
        dtype: str | None = None,
        mesh: MeshLike = None,
        batch_size: int | None = None,
    ) -> "Detector":
        """Open a detector folder, by default the bundled one. The options are those of `use`.

        With none of them, the model is not touched until the first audit.
        """
        with detector_folder(DETECTOR if path is None else path).read() as (fields, payload):
            arrays = storage.load_arrays(payload / "checkpoint")
            settings = with_fields(ValidatorSettings(), fields["validator"])
            detector = cls(
                Recipe.restore(fields, _section(arrays, "frames")),
                storage.restore_validator(
                    fields["blocks"], settings, _section(arrays, "validator")
                ),
                float(fields["threshold"]),
                fields["card"],
            )
        if (model, dtype, mesh, batch_size) != (None, None, None, None):
            detector.use(model, dtype=dtype, mesh=mesh, batch_size=batch_size)
        return detector

    def use(
        self,
        model: ModelLike | None = None,
        *,
        dtype: str | None = None,
        mesh: MeshLike = None,
        batch_size: int | None = None,
    ) -> "Detector":
        """Choose how the model runs, or where it now lives. Any other model is refused."""
        self._extractor = self.recipe.extractor(
            open_model(model or self.recipe.model, dtype, mesh, batch_size)
        )
        return self

    @property
    def extractor(self) -> Extractor:
        return self._extractor or self.use().extractor

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder. A detector that is already there stays whole until this one is."""

        def fill(payload: Path) -> dict[str, Any]:
            sections = {
                "frames": self.recipe.arrays(),
                "validator": storage.validator_arrays(self.validator),
            }
            arrays = {
                f"{name}-{key}": a for name, part in sections.items() for key, a in part.items()
            }
            storage.save_arrays(payload / "checkpoint", arrays)
            return self.recipe.fields() | {
                "blocks": self.validator.blocks,
                "validator": asdict(self.validator.settings),
                "threshold": self.threshold,
                "card": self.card,
            }

        if jax.process_index() == 0:
            detector_folder(path).write(fill)

    def audit(self, rows: Rows, *, progress: bool = False) -> list[dict[str, Any]]:
        """Each row, from an iterable or a file, with its verdict, in input order."""
        return list(self.iter_audit(rows, progress=progress))

    def iter_audit(self, rows: Rows, *, progress: bool = False) -> Iterator[dict[str, Any]]:
        """As `audit`, but streamed, in memory that does not grow with the number of rows."""
        source, count = open_rows(rows)
        extractor = self.extractor
        with progress_bar("Auditing", count, progress) as bar:
            for chunk in extractor.read(source, bar.update):
                grids = [item.signatures for item in chunk if isinstance(item, Reading)]
                scores = iter(score_grids(self.validator, grids, extractor.model.mesh))
                for item in chunk:
                    if isinstance(item, Reading):
                        fields = verdict(
                            item, next(scores), self.validator.settings, self.threshold
                        )
                    else:
                        fields = no_verdict(item)
                    yield with_verdict(item.row, fields)


def _section(arrays: dict[str, Any], name: str) -> dict[str, Any]:
    prefix = f"{name}-"
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}
