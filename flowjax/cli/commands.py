"""Each command is one call of the Python API, and a summary."""

import dataclasses
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

import flowjax
from flowjax.bundled import EXAMPLES
from flowjax.cli import summaries
from flowjax.data.outputs import AUDIT, GENERATION, LABELLING, Fields
from flowjax.data.readers import rows_file
from flowjax.data.writing import check_output_file, write_rows
from flowjax.errors import ConfigError


def demo(args: Namespace) -> None:
    detector = flowjax.Detector.load(**_model_options(args))
    _say(args, summaries.demo(detector, detector.audit(EXAMPLES, progress=_progress(args))))


def audit(args: Namespace) -> None:
    _check_files(args, AUDIT)
    detector = flowjax.Detector.load(args.detector, model=args.model, **_model_options(args))
    counts = _write(detector.iter_audit(args.file, progress=_progress(args)), args, "flagged")
    _say(args, summaries.audit(counts, args.out))


def generate(args: Namespace) -> None:
    _check_files(args, GENERATION)
    names = (
        "max_new_tokens",
        "temperature",
        "top_k",
        "top_p",
        "repetition_penalty",
        "seed",
        "prompt",
    )
    options = {name: getattr(args, name) for name in names} | _model_options(args)
    rows = flowjax.iter_answers(args.file, args.model, progress=_progress(args), **options)
    _say(args, summaries.generate(_write(rows, args, "stop_reason"), args.out))


def label(args: Namespace) -> None:
    _check_files(args, LABELLING)
    names = (field.name for field in dataclasses.fields(flowjax.Judge))
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    if args.by == "gold" and options:
        raise ConfigError("The judge's options need --by judge.")
    if args.by == "judge" and not (args.base_url and args.model):
        raise ConfigError("--by judge needs --base-url and --model, and sends rows' text there.")
    judge = flowjax.Judge(**options) if options else None
    cache = args.out.with_name(f"{args.out.name}.verdicts.sqlite")
    rows = flowjax.iter_labels(args.file, judge, cache=cache, progress=_progress(args))
    _say(args, summaries.label(_write(rows, args, "label", "label_status"), args.out))


def extract(args: Namespace) -> None:
    statuses = flowjax.extract(
        args.file,
        args.out,
        detector=args.detector,
        model=args.model,
        config=args.config,
        progress=_progress(args),
        **_model_options(args),
    )
    _say(args, summaries.extract(statuses, args.out))


def train(args: Namespace) -> None:
    detector = flowjax.train(
        *args.files,
        model=args.model,
        config=args.config,
        out=args.out,
        progress=_progress(args),
        **_model_options(args),
    )
    _say(args, summaries.train(detector, args.out))


COMMANDS = {command.__name__: command for command in (demo, audit, generate, label, extract, train)}


def _model_options(args: Namespace) -> dict[str, Any]:
    return {"dtype": args.dtype, "mesh": args.mesh, "batch_size": args.batch_size}


def _progress(args: Namespace) -> bool:
    return not args.quiet and args.first_host


def _say(args: Namespace, text: str) -> None:
    if args.first_host:
        print(text)


def _check_files(args: Namespace, fields: Fields) -> None:
    check_output_file(args.out, rows_file(args.file), fields)


def _write(
    rows: Iterator[dict[str, Any]], args: Namespace, outcome: str, status: str = "status"
) -> Counter[tuple[str, Any]]:
    """Count rows by (status, outcome). Every host helps compute them, and the first writes."""
    counts: Counter[tuple[str, Any]] = Counter()

    def counted() -> Iterator[dict[str, Any]]:
        for row in rows:
            counts[row[status], row[outcome]] += 1
            yield row

    stream = counted()
    if args.first_host:
        write_rows(stream, args.out)
    for _ in stream:
        pass
    return counts
