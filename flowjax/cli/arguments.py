"""The commands and their options. Nothing here imports JAX."""

import argparse
from pathlib import Path

from flowjax import __version__
from flowjax.bundled import MODEL

_ROWS = "JSON Lines, a HaluEval file, or RAGTruth's response.jsonl"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="flowjax",
        description="Find hallucinated answers from a model's flow through its depth.",
    )
    parser.add_argument("--version", action="version", version=f"flowjax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, job: str, out: str | None = None) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=job, description=f"{job.capitalize()}.")
        if out:
            added.add_argument("--out", type=Path, required=True, help=out)
        added.add_argument("--quiet", action="store_true", help="show no progress bars")
        if name != "label":
            _add_run_options(added)
        return added

    command("demo", "audit a dozen examples with the bundled detector")

    audit = command("audit", "score existing answers", "the JSON Lines file to write")
    audit.add_argument("file", type=Path, help=_ROWS)
    audit.add_argument("--detector", type=Path, help="a detector folder (default: the bundled one)")
    audit.add_argument("--model", help="where the detector's model now lives, if it has moved")

    generate = command("generate", "have a model write answers", "the JSON Lines file to write")
    generate.add_argument("file", type=Path, help=_ROWS)
    generate.add_argument(
        "--model", default=MODEL, help="a hub name or folder (default: %(default)s)"
    )
    generate.add_argument("--max-new-tokens", type=int, default=128, help="default: %(default)s")
    generate.add_argument(
        "--temperature", type=float, default=0.0, help="default: 0, which is greedy"
    )
    generate.add_argument(
        "--top-k", type=int, default=0, help="default: 0, which keeps every token"
    )
    generate.add_argument("--top-p", type=float, default=1.0, help="default: 1")
    generate.add_argument("--repetition-penalty", type=float, help="default: the model's own")
    generate.add_argument("--seed", type=int, default=0, help="default: 0")
    generate.add_argument(
        "--prompt",
        choices=["auto", "chat", "plain"],
        default="auto",
        help="the chat template or the paper's plain text (default: chat, if the model has one)",
    )

    label = command("label", "label answers, for training", "the JSON Lines file to write")
    label.add_argument("file", type=Path, help=_ROWS)
    label.add_argument(
        "--by", choices=["gold", "judge"], required=True, help="match gold answers, or ask a model"
    )
    _add_judge_options(label)

    extract = command("extract", "store flow signatures", "the store folder to write")
    extract.add_argument("file", type=Path, help=_ROWS)
    extract.add_argument(
        "--detector", type=Path, help="use this detector's frames (default: the bundled one)"
    )
    extract.add_argument(
        "--model", help="a hub name or folder; without --detector, frames are fitted anew"
    )
    extract.add_argument("--config", type=Path, help="a YAML file of settings, with --model")

    train = command("train", "fit a detector to labelled answers", "the detector folder to write")
    train.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help=f"{_ROWS}; or signature stores"
    )
    train.add_argument("--model", help=f"a hub name or folder (default: a store's own, or {MODEL})")
    train.add_argument(
        "--config", type=Path, help="a YAML file of settings, such as configs/paper.yaml"
    )
    return parser


def _add_judge_options(parser: argparse.ArgumentParser) -> None:
    judge = parser.add_argument_group("the judge (the rows' text is sent to it)")
    judge.add_argument(
        "--base-url", metavar="URL", help="an OpenAI-compatible endpoint, ending in /v1"
    )
    judge.add_argument("--model", help="the judge's name there")
    judge.add_argument(
        "--api-key-env",
        metavar="NAME",
        help="the variable with the key (default: FLOWJAX_JUDGE_API_KEY)",
    )
    judge.add_argument("--concurrency", type=int, help="requests at once (default: 4)")
    judge.add_argument("--retries", type=int, help="for each request (default: 5)")
    judge.add_argument(
        "--response-format",
        choices=["json_schema", "json_object", "none"],
        help="default: json_schema",
    )
    judge.add_argument("--temperature", type=float, help="default: the endpoint's own")
    judge.add_argument("--max-tokens", type=int, help="in a reply (default: the endpoint's own)")


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running the model")
    group.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        help="default: bfloat16 where the hardware has it",
    )
    group.add_argument(
        "--batch-size", type=int, metavar="ROWS", help="an upper limit on rows at once"
    )
    group.add_argument("--mesh", help="such as data=2,model=4 or 2x4 (default: all devices)")

    hosts = parser.add_argument_group(
        "several hosts (run the same command on each; the first writes)"
    )
    hosts.add_argument(
        "--distributed", action="store_true", help="find the others through Slurm, MPI or Cloud TPU"
    )
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="or name the first host here")
    hosts.add_argument("--num-processes", type=int, metavar="N", help="with --coordinator")
    hosts.add_argument("--process-id", type=int, metavar="I", help="with --coordinator, from 0")
