"""Each command is one call of the Python API, and a summary. It may return an exit code."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import flowjax
from flowjax import bundled
from flowjax.cli import summaries, tables
from flowjax.cli.options import DECODING, REPAIR, RUNNING
from flowjax.cli.tally import Tally
from flowjax.data import outputs
from flowjax.data.readers import RowFile
from flowjax.data.writing import check_output_file, write_json
from flowjax.errors import ConfigError, DataError
from flowjax.resuming import write_resumably

RATE_EXCEEDED = 3
_METRICS_VERSION = {"flowjax_metrics": 1}


def demo(args: Namespace) -> None:
    detector, progress = flowjax.Detector.load(**_given(args, RUNNING)), _progress(args)
    _say(args, summaries.demo_audit(detector, detector.audit(bundled.EXAMPLES, progress=progress)))
    written = detector.generate(bundled.QUESTIONS, max_new_tokens=32, progress=progress)
    _say(args, summaries.demo_repair(written))


def audit(args: Namespace) -> int:
    rows, detector = _rows(args, outputs.AUDIT.wrote), _detector(args)
    tally = _write(args, detector.iter_audit, rows, _identity(detector))
    _say(args, summaries.audit(tally, args.out))
    if args.fail_above is None or (
        tally.scored and tally.flagged / tally.scored <= args.fail_above
    ):
        return 0
    _say(args, summaries.gate(tally, args.fail_above))
    return RATE_EXCEEDED


def refine(args: Namespace) -> None:
    rows, detector = _rows(args, outputs.REPAIR.wrote), _detector(args)
    options = _given(args, DECODING + REPAIR)
    tally = _write(args, detector.iter_refine, rows, _identity(detector), **options)
    _say(args, summaries.refine(tally, args.out))


def generate(args: Namespace) -> None:
    rows = _rows(
        args,
        lambda start: outputs.GENERATION.wrote(start) or outputs.REPAIR.wrote(start),
        pairs=False,
    )
    if args.self_check:
        detector = _detector(args)
        if args.prompt not in (None, "auto", detector.recipe.prompt):
            raise ConfigError(f"This detector reads {detector.recipe.prompt} prompts only.")
        options = _given(args, DECODING + REPAIR)
        tally = _write(args, detector.iter_generate, rows, _identity(detector), **options)
        return _say(args, summaries.refine(tally, args.out))
    if _given(args, (*REPAIR, "detector")):
        raise ConfigError("--detector and the options of repair need --self-check.")
    model = flowjax.LanguageModel(args.model or bundled.MODEL, **_given(args, RUNNING))
    answers, options = (
        partial(flowjax.iter_answers, model=model),
        _given(args, (*DECODING, "prompt")),
    )
    tally = _write(args, answers, rows, model.identity(args.prompt or "auto"), **options)
    return _say(args, summaries.generate(tally, args.out))


def label(args: Namespace) -> None:
    rows, judge = _rows(args, outputs.LABELLING.wrote), _judge(args, "--model")
    if (args.by == "judge") != (judge is not None):
        raise ConfigError(
            "--by judge needs --base-url and --model, and sends rows' text there."
            if judge is None
            else "The judge's options need --by judge."
        )
    cache = args.out.with_name(f"{args.out.name}.verdicts.sqlite")
    labels = partial(flowjax.iter_labels, judge=judge, cache=cache)
    tally = _write(args, labels, rows, judge and judge.identity(), match=args.match)
    _say(args, summaries.label(tally, args.out))


def extract(args: Namespace) -> None:
    options = _given(args, ("detector", "model", "config", *RUNNING))
    rows = RowFile(args.files[0], _columns(args))
    statuses = flowjax.extract(rows, args.out, progress=_progress(args), **options)
    _say(args, summaries.extract(statuses, args.out))


def train(args: Namespace) -> None:
    options = _given(args, ("model", "config", "out", "match", *RUNNING))
    detector = flowjax.train(*_sources(args), progress=_progress(args), **options)
    _say(args, summaries.train(detector, args.out))


def evaluate(args: Namespace) -> None:
    mark = next(iter(_METRICS_VERSION)).encode()
    check_output_file(args.out, map(Path, args.files), lambda start: mark in start)
    metrics = _detector(args).evaluate(*_sources(args), progress=_progress(args))
    if args.first_host:
        write_json(_METRICS_VERSION | metrics, args.out)
    _say(args, f"{tables.detection(metrics)}\nWrote {args.out}.")


def calibrate(args: Namespace) -> None:
    from flowjax.parts import detector_folder

    detector_folder(args.out).check_writable()
    if args.out.exists() and args.out.samefile(args.detector or bundled.DETECTOR):
        raise DataError(f"{args.out} is the detector that is read; name another folder to write.")
    options = _given(args, ("false_alarm_rate", "match"))
    detector = _detector(args).recalibrate(*_sources(args), progress=_progress(args), **options)
    detector.save(args.out)
    _say(args, summaries.calibrate(detector, args.out))


def report(args: Namespace) -> None:
    from flowjax.report.page import MARK

    rows, metrics = _rows(args, lambda start: MARK.encode() in start), None
    if args.metrics:
        try:
            metrics = json.loads(args.metrics.read_bytes())
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot read {args.metrics} as JSON: {error}") from error
    totals = flowjax.write_report(rows, args.out, metrics, Path(rows.name).name)
    _say(args, summaries.report(totals, args.out))


def run(args: Namespace) -> None:
    experiment = flowjax.load_experiment(
        args.experiment, **_given(args, ("data", "out", "model", "rows"))
    )
    judge, options = _judge(args, "--judge-model"), _given(args, RUNNING)
    results = flowjax.run_experiment(experiment, judge, progress=_progress(args), **options)
    _say(args, summaries.run(results))


COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    command.__name__: command
    for command in (
        demo,
        audit,
        refine,
        report,
        generate,
        label,
        extract,
        train,
        evaluate,
        calibrate,
        run,
    )
}


def _given(args: Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _progress(args: Namespace) -> bool:
    return not args.quiet and args.first_host


def _say(args: Namespace, text: str) -> None:
    if args.first_host:
        print(text, flush=True)


def _columns(args: Namespace) -> dict[str, str]:
    if len(columns := dict(args.column)) < len(set(args.column)):
        raise ConfigError("--column names one field twice.")
    return columns


def _rows(args: Namespace, is_own: Callable[[bytes], bool], pairs: bool = True) -> RowFile:
    """The input, once it is known to be readable and the output to be free."""
    rows = RowFile(args.files[0], _columns(args))
    check_output_file(args.out, [rows.path], is_own)
    rows.count(pairs)
    return rows


def _sources(args: Namespace) -> list[Any]:
    from flowjax.store import as_store

    stores = map(as_store, args.files)
    return [
        RowFile(name, _columns(args)) if store is None else store
        for name, store in zip(args.files, stores, strict=True)
    ]


def _detector(args: Namespace) -> "flowjax.Detector":
    return flowjax.Detector.load(args.detector, **_given(args, ("model", *RUNNING)))


def _identity(detector: "flowjax.Detector") -> list[Any]:
    return [detector.identity(), detector.extractor.model.identity(detector.recipe.prompt)]


def _judge(args: Namespace, model_flag: str) -> "flowjax.Judge | None":
    given = _given(args, [name for name in vars(args) if name.startswith("judge_")])
    options = {name.removeprefix("judge_"): value for name, value in given.items()}
    if options and not {"base_url", "model"} <= options.keys():
        raise ConfigError(f"A judge needs --base-url and {model_flag}, and is sent rows' text.")
    return flowjax.Judge(**options) if options else None


def _write(
    args: Namespace, make: Callable[..., Iterable[Any]], rows: RowFile, maker: Any, **options: Any
) -> Tally:
    """`maker` names the model, detector or judge, so that another's rows are never mixed in."""
    tally, identity = Tally(), [args.command, rows.identity(), maker, options]
    after = partial(make, rows, progress=_progress(args), **options)
    write_resumably(args.out, identity, lambda skip: after(skip=skip), tally.add, args.first_host)
    return tally
