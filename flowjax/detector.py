"""A trained detector: audits, repairs and writes rows of text, and lives in one folder."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from flowjax.auditing import Auditor
from flowjax.author import Author
from flowjax.bundled import DETECTOR
from flowjax.data.examples import Example, labelled_examples, require_calibration_rows
from flowjax.data.readers import Rows, open_rows, read_rows
from flowjax.data.rows import Row
from flowjax.data.splits import prompt_numbers
from flowjax.errors import ConfigError, DataError, DetectorError
from flowjax.evaluating import Evaluator, Labelled, readings
from flowjax.extraction import Extractor
from flowjax.fitting import counts, outcomes
from flowjax.labelling.gold import Match
from flowjax.language_model import ModelLike, open_model
from flowjax.models.sharding import MeshLike, make_mesh
from flowjax.parts import Parts, detector_folder
from flowjax.refinement.settings import RepairSettings
from flowjax.repair_trials import tuned_for_repair
from flowjax.repairing import Repairer
from flowjax.report.results import Results
from flowjax.searching import Searcher
from flowjax.store import SignatureStore, as_store
from flowjax.streaming import in_halves, stream_results
from flowjax.validator.calibration import calibrate


class Detector(Parts):
    """The `card` says how it was trained, and what it measured on rows that it never saw."""

    _extractor: Extractor | None = None

    @classmethod
    def of(cls, parts: Parts) -> "Detector":
        return cls(*(getattr(parts, field.name) for field in fields(Parts)))

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, **options: Any) -> "Detector":
        """Open a detector folder, by default the bundled one. The options are those of `use`."""
        return cls.of(Parts.read(detector_folder(DETECTOR if path is None else path))).use(
            **options
        )

    def use(
        self,
        model: ModelLike | None = None,
        *,
        dtype: str | None = None,
        mesh: MeshLike = None,
        batch_size: int | None = None,
    ) -> "Detector":
        """Choose how the model runs, or where it now lives. Any other model is refused.

        With no option given, the model is not touched until it is needed.
        """
        if (model, dtype, mesh, batch_size) != (None, None, None, None):
            opened = open_model(model or self.recipe.model, dtype, mesh, batch_size)
            self._extractor = self.recipe.extractor(opened)
        return self

    @property
    def extractor(self) -> Extractor:
        return self._extractor or self.use(self.recipe.model).extractor

    @property
    def auditor(self) -> Auditor:
        return Auditor(self.extractor, self.validator, self.calibration)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder. A detector that is already there stays whole until this one is."""
        if jax.process_index() == 0:
            with (folder := detector_folder(path)).locked():
                self.write(folder)

    def audit(self, rows: Rows, **options: Any) -> Results:
        """Each row with its verdict, in input order."""
        return Results(self.iter_audit(rows, **options))

    def iter_audit(
        self, rows: Rows, *, progress: bool = False, skip: int = 0
    ) -> Iterator[dict[str, Any]]:
        """As `audit`, but streamed in flat memory, and without the first `skip` rows."""
        opened, auditor = open_rows(rows), self.auditor
        steps = auditor.audit, auditor.refuse
        return stream_results(
            self.extractor.model,
            opened,
            *steps,
            "Auditing",
            progress,
            skip,
            prepare=auditor.prepare,
        )

    def refine(self, rows: Rows, **options: Any) -> Results:
        """Each row with its verdict, and a new answer where a repair was found."""
        return Results(self.iter_refine(rows, **options))

    def iter_refine(
        self, rows: Rows, *, progress: bool = False, skip: int = 0, **options: Any
    ) -> Iterator[dict[str, Any]]:
        """`options` are the fields of `RepairSettings`, and the decoding options of generation."""
        opened, repairer = open_rows(rows), self._repairer(options)
        steps = in_halves(self.extractor.model, repairer.refine), repairer.refuse
        return stream_results(self.extractor.model, opened, *steps, "Refining", progress, skip)

    def generate(self, rows: Rows, **options: Any) -> Results:
        """Each row with an answer that was scored as it was decoded, and repaired if suspect."""
        return Results(self.iter_generate(rows, **options))

    def iter_generate(
        self, rows: Rows, *, progress: bool = False, skip: int = 0, **options: Any
    ) -> Iterator[dict[str, Any]]:
        """`options` are those of `iter_refine`; `strategy="none"` only scores."""
        opened, repairer = open_rows(rows, pairs=False), self._repairer(options)
        steps = in_halves(self.extractor.model, repairer.generate), repairer.refuse_to_generate
        return stream_results(self.extractor.model, opened, *steps, "Generating", progress, skip)

    def stream(self, row: Row, **options: Any) -> Iterator[dict[str, Any]]:
        """One answer's tokens with their scores, and last `{"row": ...}`, as from `generate`."""
        return self._repairer(options).stream(next(read_rows([row], pairs=False)))

    def evaluate(self, rows: Rows | SignatureStore, *, progress: bool = False) -> dict[str, Any]:
        """Figures on labelled rows, or on a store of them, beside the baselines'."""
        listed, examples, pairs, mesh = self._labelled(rows, progress)
        budget = self.card["false_alarm_budget"]
        evaluator = Evaluator(self.validator, self.calibration, self.probes, budget, mesh)
        found = evaluator.evaluate(pairs, self.seen)
        if unlabelled := len(listed) - len(examples):
            found["not_scored"]["unlabelled_or_incomplete"] = unlabelled
        return found

    def recalibrate(
        self,
        rows: Rows | SignatureStore,
        *,
        false_alarm_rate: float = 0.1,
        match: Match = "lenient",
        progress: bool = False,
    ) -> "Detector":
        """A detector with the same weights, and probabilities and thresholds from these rows.

        Rows with `gold` answers also choose when to repair, unless they come from a store.
        """
        if not 0 <= false_alarm_rate < 1:
            raise ConfigError(f"false_alarm_rate must be in [0, 1), not {false_alarm_rate}.")
        listed, examples, pairs, mesh = self._labelled(rows, progress)
        require_calibration_rows([example.label.value for example in examples])
        held_out = outcomes(self.validator, readings(pairs, Counter()), mesh)
        require_calibration_rows([outcome.label for outcome in held_out])
        used = [listed[example.row_number] for example in examples]
        tuned = replace(
            self,
            calibration=calibrate(held_out, false_alarm_rate, self.calibration.tokens),
            seen=np.unique(np.concatenate([self.seen, *prompt_numbers(used)])),
            card=self.card
            | {"false_alarm_budget": false_alarm_rate, "recalibrated": counts(examples)},
        )
        tuned._extractor = self._extractor
        if as_store(rows) is None:
            tuned.calibration = tuned_for_repair(tuned.auditor, used, match, progress)
        return tuned

    def _repairer(self, options: dict[str, Any]) -> Repairer:
        given = {name: value for name, value in options.items() if value is not None}
        own = {f.name: given.pop(f.name) for f in fields(RepairSettings) if f.name in given}
        author = Author(self.extractor.model, self.recipe.prompt, **given)
        budget = given.get("max_new_tokens")
        return Repairer(Searcher(self.auditor, author, RepairSettings(**own), budget))

    def _labelled(
        self, rows: Rows | SignatureStore, progress: bool
    ) -> tuple[list[Row], list[Example], Iterable[Labelled], Mesh]:
        """All rows, the labelled ones, those with their evidence, and the mesh to score it on."""
        store = as_store(rows)
        if store is not None and not self.recipe.matches(store.recipe):
            raise DetectorError("This store was not extracted with the detector's own frames.")
        listed = list(read_rows(rows)) if store is None else [item.row for item in store]  # type: ignore[arg-type]
        if not (examples := labelled_examples(listed)):
            raise DataError("No row has a question, an answer and a label (1 = hallucinated).")
        if store is not None:
            return listed, examples, [(e, store[e.row_number]) for e in examples], make_mesh()
        items = self.extractor.read([listed[example.row_number] for example in examples], progress)
        return listed, examples, zip(examples, items, strict=True), self.extractor.model.mesh
