"""Measures a detector on labelled rows, beside baselines on the same rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Mesh

from flowjax.auditing import Assessed, held_batches
from flowjax.data.examples import Example
from flowjax.data.labels import covered
from flowjax.data.rows import field
from flowjax.data.splits import prompt_numbers
from flowjax.evaluation.attribution import Analysis, attribute_answers
from flowjax.evaluation.baselines import Probes, answer_baselines, token_baselines
from flowjax.evaluation.metrics import Measured, Tokens, figures, grouped_figures
from flowjax.extraction import Reading, Skipped
from flowjax.validator.calibration import Calibration
from flowjax.validator.scoring import score_answers
from flowjax.validator.validator import Validator
from flowjax.verdicts import verdict

Labelled = tuple[Example, Reading | Skipped]


@dataclass(frozen=True)
class Evaluator:
    validator: Validator
    calibration: Calibration
    probes: Probes
    false_alarm_rate: float
    mesh: Mesh

    def evaluate(
        self, pairs: Iterable[Labelled], seen: np.ndarray, analyse: bool = True
    ) -> dict[str, Any]:
        """`seen` holds the prompt numbers of the rows that the detector was fitted on."""
        analysis = Analysis(self.validator) if analyse else None
        unscored: Counter[str] = Counter()
        measured, rows, unfamiliar = [], [], 0
        for batch in held_batches(readings(pairs, unscored)):
            evidence = [item.evidence for _, item in batch]
            scores = score_answers(self.validator, evidence, self.mesh)
            causes = attribute_answers(self.validator, evidence, self.mesh) if analysis else []
            for at, ((example, item), scored) in enumerate(zip(batch, scores, strict=True)):
                assessed = Assessed.of(item, scored)
                fields = verdict(*assessed, self.calibration)
                measured.append(self._measure(example, item, assessed, fields))
                rows.append(item.row)
                unfamiliar += fields["out_of_distribution"]
                if analysis:
                    events = self.calibration.tokens(scored.events)
                    analysis.add(example.label.value, fields, events, causes[at])

        known = set(seen.tolist())
        marks = prompt_numbers(rows)
        unseen = [
            row for row, own in zip(measured, marks, strict=True) if known.isdisjoint(own.tolist())
        ]
        found = grouped_figures(measured, self.false_alarm_rate) | {
            "false_alarm_budget": self.false_alarm_rate,
            "not_scored": dict(unscored),
            "out_of_distribution": unfamiliar,
            "seen_in_training": len(measured) - len(unseen),
        }
        if 0 < len(unseen) < len(measured):
            found["unseen"] = figures(unseen, self.false_alarm_rate)
        found["warnings"] = list(_warnings(found))
        return found | ({"analysis": analysis.figures()} if analysis else {})

    def _measure(
        self, example: Example, item: Reading, assessed: Assessed, fields: dict[str, Any]
    ) -> Measured:
        probes, tokens = self.probes.of_kind(assessed.kind), None
        if (spans := example.label.spans) is not None:
            characters = np.arange(len(assessed.answer))[:, None] + [0, 1]
            flagged = covered([(s["start"], s["end"]) for s in fields["flagged_spans"]], characters)
            true = covered(spans, characters)
            tokens = Tokens(
                covered(spans, item.offsets),
                {"detector": assessed.scored.events.max(axis=1)}
                | token_baselines(item.evidence, probes),
                (flagged.sum(), true.sum(), (flagged & true).sum()),
            )
        group = field(item.row, "group")
        return Measured(
            example.label.value,
            example.source,
            None if group is None else str(group),
            {"detector": fields["score"]} | answer_baselines(item.row, item.evidence, probes),
            fields["flagged"],
            tokens,
        )


def readings(
    pairs: Iterable[Labelled], unscored: Counter[str]
) -> Iterator[tuple[Example, Reading]]:
    """The pairs that have evidence. The others are counted by status."""
    for example, item in pairs:
        if isinstance(item, Reading):
            yield example, item
        else:
            unscored[item.status.value] += 1


def _warnings(found: dict[str, Any]) -> Iterator[str]:
    if seen := found["seen_in_training"]:
        yield (
            f"{seen} of these {found['rows']} rows share a question or context with the detector's "
            "training data, so the figures flatter it."
            + " Those under `unseen` leave them out."
            * ("unseen" in found)
        )
    if found["out_of_distribution"] > 0.1 * found["rows"]:
        yield f"{found['out_of_distribution']} rows are unlike those that the detector has met."
    if "auroc" not in found:
        yield "The rows are too few, or of one class only, so there is no AUROC."
    parts: Sequence[tuple[str, Any]] = [("these rows", found), *found["groups"].items()]
    for name, part in parts:
        if "auroc" in part and part["auroc_lead"]["value"] < 0:
            best = part["best_baseline"]
            theirs, ours = (part["auroc"][scorer]["value"] for scorer in (best, "detector"))
            scores = f"AUROC {theirs:.3f} to {ours:.3f}"
            yield f"The {best} baseline beats the detector on {name}: {scores}."
