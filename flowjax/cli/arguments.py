"""The commands and their options. Nothing here imports JAX."""

import argparse
from pathlib import Path

from flowjax import __version__
from flowjax.bundled import MODEL
from flowjax.cli import options

_ROWS = "JSON Lines, JSON, CSV, TSV or Parquet; - for standard input"
_JSONL = "the JSON Lines file to write"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="flowjax",
        description="Find and repair hallucinated answers, from a model's flow through its depth.",
    )
    parser.add_argument("--version", action="version", version=f"flowjax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, job: str, out: str = "", reads: str = _ROWS) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=job, description=f"{job[0].upper()}{job[1:]}.")
        if out:
            added.add_argument(
                "files", nargs="+" if name == "train" else 1, metavar="FILE", help=reads
            )
            added.add_argument("--out", type=Path, required=True, help=out)
            options.add_columns(added)
        added.add_argument("--quiet", action="store_true", help="show no progress bars")
        if name not in ("label", "report"):
            options.add_running(added)
        if name not in ("label", "report", "run"):
            options.add_hosts(added)
        return added

    command("demo", "audit and repair a few examples with the bundled detector")

    audit = command("audit", "score existing answers", _JSONL)
    options.add_detector(audit)
    audit.add_argument(
        "--fail-above",
        type=options.rate,
        metavar="RATE",
        help="exit with 3 if more of the scored rows are flagged, such as 0.05 or 5%%",
    )

    refine = command("refine", "score answers and repair the suspect ones", _JSONL)
    options.add_detector(refine)
    options.add_decoding(refine, "each row's own, or 128")
    options.add_repair(refine)

    report = command(
        "report",
        "make one HTML page of results",
        "the page to write",
        "the output of audit or refine",
    )
    report.add_argument("--metrics", type=Path, help="add the figures that evaluate wrote here")

    generate = command("generate", "have a model write answers", _JSONL)
    generate.add_argument(
        "--model", help=f"a hub name or folder (default: the detector's, or {MODEL})"
    )
    generate.add_argument(
        "--prompt",
        choices=["auto", "chat", "plain"],
        help="the chat template or the paper's plain text (default: chat, if the model has one)",
    )
    generate.add_argument(
        "--self-check", action="store_true", help="score while decoding, and repair"
    )
    generate.add_argument(
        "--detector", type=Path, help="for --self-check (default: the bundled one)"
    )
    options.add_decoding(generate, "128")
    options.add_repair(generate)

    label = command("label", "label answers, for training", _JSONL)
    label.add_argument(
        "--by", choices=["gold", "judge"], required=True, help="match gold answers, or ask a model"
    )
    options.add_match(label)
    options.add_judge(label, "--model")

    extract = command("extract", "store flow signatures", "the store folder to write")
    extract.add_argument(
        "--detector", type=Path, help="use this detector's frames (default: the bundled one)"
    )
    extract.add_argument(
        "--model", help="a hub name or folder; without --detector, frames are fitted anew"
    )
    extract.add_argument("--config", type=Path, help="a YAML file of settings, with --model")

    stores = f"{_ROWS}; or a signature store"
    train = command(
        "train", "fit a detector to labelled answers", "the detector folder to write", stores
    )
    train.add_argument("--model", help=f"a hub name or folder (default: a store's own, or {MODEL})")
    train.add_argument(
        "--config", type=Path, help="a YAML file of settings, such as configs/paper.yaml"
    )
    options.add_match(train)

    evaluate = command(
        "evaluate", "measure a detector, beside baselines", "the JSON file to write", stores
    )
    options.add_detector(evaluate)

    calibrate = command(
        "calibrate",
        "fit a detector's scores and thresholds to your rows",
        "the detector folder to write",
        stores,
    )
    options.add_detector(calibrate)
    calibrate.add_argument(
        "--false-alarm-rate", type=options.rate, default=0.1, metavar="RATE", help="default: 10%%"
    )
    options.add_match(calibrate)

    run = command("run", "run a whole experiment, resumably")
    run.add_argument(
        "experiment", type=Path, metavar="CONFIG", help="such as configs/small/qa.yaml"
    )
    for name in ("data", "out", "model"):
        run.add_argument(f"--{name}", help="in place of the config's")
    run.add_argument("--rows", type=int, help="in place of the config's")
    options.add_judge(run, "--judge-model")
    return parser
