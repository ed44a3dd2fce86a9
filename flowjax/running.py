"""Runs an experiment's stages in one folder. A stage is repeated only if its inputs changed."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from flowjax import __version__
from flowjax.answering import iter_answers
from flowjax.data.examples import labelled_examples
from flowjax.data.readers import RowFile, read_rows
from flowjax.data.rows import Row
from flowjax.data.writing import digest, sole_writer, write_json
from flowjax.detector import Detector
from flowjax.errors import ConfigError, DataError
from flowjax.evaluation.repairs import repair_figures, repairs_of
from flowjax.experiment import Experiment
from flowjax.labelling.judge import Judge
from flowjax.labelling.labels import iter_labels
from flowjax.language_model import ModelLike, open_model
from flowjax.report.page import write_report
from flowjax.resuming import write_resumably
from flowjax.store import SignatureStore
from flowjax.training import extract, train


def run_experiment(
    experiment: Experiment,
    judge: Judge | None = None,
    *,
    model: ModelLike | None = None,
    progress: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Generate, label, extract, train, evaluate and refine. Gives what `results.json` holds.

    `options` are `dtype`, `mesh` and `batch_size`.
    """
    if (experiment.labels == "judge") != (judge is not None):
        raise ConfigError(
            "`labels: judge` and a judge go together. Name one with --base-url and --judge-model; "
            "the rows' text is then sent there."
        )
    config, own = experiment.detector_config(), experiment.labels != "supplied"
    given = list(islice(RowFile(experiment.data).rows(pairs=not own), experiment.rows))
    opened, out = open_model(model or experiment.model, **options), Path(experiment.out)
    stages = _Stages(out)
    budget: dict[str, Any] = {"max_new_tokens": experiment.max_new_tokens}

    def labelled(name: str, rows: list[Row]) -> list[Row]:
        cache = out / "verdicts.sqlite"
        made = partial(
            iter_labels, rows, judge, match=experiment.match, cache=cache, progress=progress
        )
        return stages.rows(name, [rows, experiment.match, judge and judge.identity()], made)

    with sole_writer(out / ".lock", out):
        rows, reader = given, opened.identity(config.prompt)
        if own:
            made = partial(
                iter_answers, given, opened, prompt=config.prompt, progress=progress, **budget
            )
            rows = labelled("labelled", stages.rows("answers", [given, reader, budget], made))

        fitted = [rows, reader, asdict(config), experiment.match]
        if stages.pending("detector", fitted):
            how: dict[str, Any] = {"model": opened, "config": config, "progress": progress}
            extract(rows, out / "store", **how)
            train(out / "store", out=out / "detector", match=experiment.match, **how)
            stages.finish("detector", fitted)
        detector, shares = Detector.load(out / "detector", model=opened), config.training
        examples = labelled_examples(rows, shares.test_share, shares.validation_share, shares.seed)
        held_out = [example.row_number for example in examples if example.split == "test"]
        test, judged = [rows[number] for number in held_out], [fitted, detector.identity()]
        metrics = detector.evaluate(SignatureStore(out / "store").subset(held_out))

        table, shown = {}, None
        for strategy in experiment.strategies if own else ():
            made = partial(
                detector.iter_refine, test, strategy=strategy, progress=progress, **budget
            )
            shown = stages.rows(f"refined-{strategy}", [judged, budget], made)
            new = [row for row in shown if row["repair"]["action"] == "replaced"]
            relabelled = labelled(f"refined-{strategy}-labelled", new)
            table[strategy] = repair_figures(repairs_of(test, shown, relabelled))
        if shown is None:
            shown = stages.rows(
                "audited", judged, partial(detector.iter_audit, test, progress=progress)
            )

        results = {"experiment": asdict(experiment), "detection": metrics, "refinement": table}
        write_json(results, out / "results.json")
        write_report(shown, out / "report.html", metrics, out.name)
    return results


class _Stages:
    def __init__(self, out: Path) -> None:
        self._out, self._file = out, out / "stages.json"
        if not self._file.is_file():
            if out.is_file() or any(out.glob("[!.]*")):
                raise DataError(f"{out} is not empty and holds no experiment; name another folder.")
            write_json({}, self._file)

    def pending(self, name: str, inputs: Any) -> bool:
        """The old mark goes at once, so that a stage cut short is never taken for the old one."""
        if self._marks().get(name) == digest([__version__, inputs]) and any(
            self._out.glob(f"{name}*")
        ):
            return False
        write_json(self._marks() | {name: None}, self._file)
        return True

    def finish(self, name: str, inputs: Any) -> None:
        write_json(self._marks() | {name: digest([__version__, inputs])}, self._file)

    def rows(self, name: str, inputs: Any, made: Callable[..., Iterable[Any]]) -> list[Any]:
        path = self._out / f"{name}.jsonl"
        if self.pending(name, inputs) or not path.is_file():
            write_resumably(path, inputs, lambda skip: made(skip=skip))
            self.finish(name, inputs)
        return list(read_rows(path)) if path.stat().st_size else []

    def _marks(self) -> dict[str, str | None]:
        return json.loads(self._file.read_bytes())
