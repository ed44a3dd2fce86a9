"""Fits a validator, its calibration and the baselines' probes to split evidence."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from flowjax.auditing import held_batches, kind_of
from flowjax.config import Config
from flowjax.data.examples import Example, require_both_classes
from flowjax.data.labels import covered
from flowjax.data.splits import prompt_numbers
from flowjax.evaluating import Evaluator, Labelled, readings
from flowjax.evaluation.baselines import Probes
from flowjax.extraction import Reading
from flowjax.parts import Parts
from flowjax.progress import progress_bar
from flowjax.recipe import Recipe
from flowjax.validator.calibration import Outcome, calibrate
from flowjax.validator.scoring import score_answers
from flowjax.validator.targets import Sample
from flowjax.validator.training import fit_validator
from flowjax.validator.validator import Validator

Usable = tuple[Example, Reading]


def fit_parts(
    recipe: Recipe,
    pairs: Sequence[Labelled],
    total_rows: int,
    config: Config,
    mesh: Mesh,
    progress: bool,
    checkpoint: Path | None = None,
) -> Parts:
    unused: Counter[str] = Counter()
    usable = list(readings(pairs, unused))
    unused += Counter(unlabelled_or_incomplete=total_rows - len(pairs))
    require_both_classes([example for example, _ in usable], unused)
    splits = {
        name: [pair for pair in usable if pair[0].split == name]
        for name in ("train", "validation", "test")
    }
    train, validation = ([make_sample(*p) for p in splits[n]] for n in ("train", "validation"))
    settings = config.training

    with progress_bar("Training", settings.epochs, progress, "epoch") as bar:

        def report(auroc: float) -> None:
            bar.set_postfix_str(f"validation AUROC {auroc:.3f}", refresh=False)
            bar.update()

        fit = fit_validator(train, validation, config.validator, settings, mesh, report, checkpoint)

    held_out = outcomes(fit.validator, splits["validation"], mesh)
    calibration = calibrate(held_out, settings.false_alarm_rate)
    probes = Probes.fit(train, validation)
    seen = seen_prompts(splits["train"] + splits["validation"])
    budget = 0.1 if settings.false_alarm_rate is None else settings.false_alarm_rate
    evaluator = Evaluator(fit.validator, calibration, probes, budget, mesh)
    card = {
        "splits": {name: counts([example for example, _ in part]) for name, part in splits.items()},
        "unused_rows": dict(unused),
        "training": asdict(settings),
        "false_alarm_budget": budget,
        "epoch": fit.epoch,
        "validation_auroc_by_epoch": [round(value, 4) for value in fit.validation_aurocs],
        "test": evaluator.evaluate(splits["test"], seen, analyse=False),
    }
    return Parts(recipe, fit.validator, calibration, probes, seen, card)


def make_sample(example: Example, item: Reading) -> Sample:
    spans = example.label.spans
    marks = None if spans is None else covered(spans, item.offsets)
    return Sample(item.evidence, example.label.value, marks, kind_of(item))


def outcomes(validator: Validator, pairs: Iterable[Usable], mesh: Mesh) -> list[Outcome]:
    found = []
    for batch in held_batches(pairs):
        samples = [make_sample(*pair) for pair in batch]
        scores = score_answers(validator, [sample.evidence for sample in samples], mesh)
        found += [
            Outcome(scored, sample.kind, sample.label, sample.token_labels)
            for sample, scored in zip(samples, scores, strict=True)
        ]
    return found


def seen_prompts(pairs: Sequence[Usable]) -> np.ndarray:
    return np.unique(np.concatenate(prompt_numbers([item.row for _, item in pairs])))


def counts(examples: Sequence[Example]) -> dict[str, Any]:
    return {
        "rows": len(examples),
        "hallucinated": sum(example.label.value for example in examples),
        "sources": len({example.source for example in examples}),
    }
