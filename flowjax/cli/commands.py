"""Each command is one call of the Python API, and a summary."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax

import flowjax
from flowjax.bundled import EXAMPLES
from flowjax.cli import summaries
from flowjax.data.readers import rows_file
from flowjax.data.writing import check_output_file, write_rows


def demo(args: Namespace) -> None:
    detector = flowjax.Detector.load(**_model_options(args))
    _say(summaries.demo(detector, detector.audit(EXAMPLES, progress=_progress(args))))


def audit(args: Namespace) -> None:
    _check_files(args, own_field="flagged")
    detector = flowjax.Detector.load(args.detector, model=args.model, **_model_options(args))
    counts = _write(detector.iter_audit(args.file, progress=_progress(args)), args, "flagged")
    _say(summaries.audit(counts, args.out))


def generate(args: Namespace) -> None:
    _check_files(args, own_field="stop_reason")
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
    _say(summaries.generate(_write(rows, args, "stop_reason"), args.out))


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
    _say(summaries.extract(statuses, args.out))


def train(args: Namespace) -> None:
    detector = flowjax.train(
        *args.files,
        model=args.model,
        config=args.config,
        out=args.out,
        progress=_progress(args),
        **_model_options(args),
    )
    _say(summaries.train(detector, args.out))


COMMANDS = {command.__name__: command for command in (demo, audit, generate, extract, train)}


def _model_options(args: Namespace) -> dict[str, Any]:
    return {"dtype": args.dtype, "mesh": args.mesh, "batch_size": args.batch_size}


def _progress(args: Namespace) -> bool:
    return not args.quiet and jax.process_index() == 0


def _say(text: str) -> None:
    if jax.process_index() == 0:
        print(text)


def _check_files(args: Namespace, own_field: str) -> None:
    check_output_file(args.out, rows_file(args.file), own_field)


def _write(
    rows: Iterator[dict[str, Any]], args: Namespace, outcome: str
) -> Counter[tuple[str, Any]]:
    """Count rows by (status, outcome). Every host helps compute them, and the first writes."""
    counts: Counter[tuple[str, Any]] = Counter()

    def counted() -> Iterator[dict[str, Any]]:
        for row in rows:
            counts[row["status"], row[outcome]] += 1
            yield row

    stream = counted()
    if jax.process_index() == 0:
        write_rows(stream, args.out)
    for _ in stream:
        pass
    return counts
