"""Fits a validator and a threshold to split signatures, and writes the detector's card."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from jax.sharding import Mesh
from scipy.special import expit

from flowjax.config import Config
from flowjax.data.examples import Example, require_both_classes
from flowjax.detector import Detector
from flowjax.evaluation.metrics import held_out_figures
from flowjax.extraction import Reading, Skipped
from flowjax.progress import progress_bar
from flowjax.recipe import Recipe
from flowjax.validator.scoring import position_tokens, score_grids
from flowjax.validator.selection import choose_threshold
from flowjax.validator.settings import ValidatorSettings
from flowjax.validator.training import Sample, fit_validator


def fit_detector(
    recipe: Recipe,
    pairs: Sequence[tuple[Example, Reading | Skipped]],
    total_rows: int,
    config: Config,
    mesh: Mesh,
    progress: bool,
) -> Detector:
    usable = [(example, item) for example, item in pairs if isinstance(item, Reading)]
    unused = Counter(item.status.value for _, item in pairs if isinstance(item, Skipped))
    unused += Counter(unlabelled_or_incomplete=total_rows - len(pairs))
    require_both_classes([example for example, _ in usable], unused)
    splits = {
        name: [pair for pair in usable if pair[0].split == name]
        for name in ("train", "validation", "test")
    }
    train, validation, test = (
        [make_sample(*pair, config.validator) for pair in part] for part in splits.values()
    )

    with progress_bar("Training", config.training.epochs, progress, "epoch") as bar:

        def report(auroc: float) -> None:
            bar.set_postfix_str(f"validation AUROC {auroc:.3f}", refresh=False)
            bar.update()

        fit = fit_validator(train, validation, config.validator, config.training, mesh, report)

    def outcomes(samples: list[Sample]) -> tuple[np.ndarray, np.ndarray]:
        scored = score_grids(fit.validator, [sample.grid for sample in samples], mesh)
        return np.array([s.label for s in samples], int), np.array([s.logit for s in scored])

    budget = config.training.false_alarm_rate
    threshold = (
        0.5 if budget is None else float(expit(choose_threshold(*outcomes(validation), budget)))
    )
    labels, logits = outcomes(test)
    rows, sources = [item.row for _, item in splits["test"]], [e.source for e, _ in splits["test"]]
    card = {
        "splits": {
            name: _counts([example for example, _ in part]) for name, part in splits.items()
        },
        "unused_rows": dict(unused),
        "training": asdict(config.training),
        "epoch": fit.epoch,
        "validation_auroc_by_epoch": [round(value, 4) for value in fit.validation_aurocs],
        "test": held_out_figures(rows, labels, expit(logits), sources, threshold),
    }
    return Detector(recipe, fit.validator, threshold, card)


def make_sample(example: Example, item: Reading, settings: ValidatorSettings) -> Sample:
    if example.label.spans is None:
        return Sample(item.signatures, example.label.value)
    starts, ends = item.offsets.T
    marked = np.zeros(len(starts), bool)
    for start, end in example.label.spans:
        marked |= (starts < end) & (start < ends)
    return Sample(
        item.signatures, example.label.value, marked[position_tokens(len(marked), settings)]
    )


def _counts(examples: Sequence[Example]) -> dict[str, Any]:
    return {
        "rows": len(examples),
        "hallucinated": sum(example.label.value for example in examples),
        "sources": len({example.source for example in examples}),
    }
