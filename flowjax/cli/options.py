"""Options that several commands share. One not given is None, so the API's default holds."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from flowjax.refinement.settings import STRATEGIES

RUNNING = ("dtype", "mesh", "batch_size")
DECODING = ("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed")
REPAIR = ("strategy", "token_budget", "sites", "rounds", "start_rivals", "culprit_rivals")


def rate(text: str) -> float:
    value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= value <= 1:
        raise ArgumentTypeError(f"{text} is not between 0 and 1; for a percentage, add %")
    return value


def _column(text: str) -> tuple[str, str]:
    field, _, name = text.partition("=")
    if not name:
        raise ArgumentTypeError(f"write FIELD=COLUMN, such as answer=reply, not {text!r}")
    return field.strip().lower(), name


def add_columns(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        type=_column,
        action="append",
        default=[],
        metavar="FIELD=COLUMN",
        help="read a field from a column of another name, such as answer=reply; repeatable",
    )


def add_detector(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--detector", type=Path, help="a detector folder (default: the bundled one)"
    )
    parser.add_argument("--model", help="where the detector's model now lives, if it has moved")


def add_match(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--match",
        choices=["lenient", "plain"],
        default="lenient",
        help="how answers are matched with gold ones (default: lenient)",
    )


def add_decoding(parser: ArgumentParser, default_budget: str) -> None:
    group = parser.add_argument_group("decoding")
    group.add_argument(
        "--max-new-tokens", type=int, help=f"in an answer (default: {default_budget})"
    )
    group.add_argument("--temperature", type=float, help="default: 0, which is greedy")
    group.add_argument("--top-k", type=int, help="default: 0, which keeps every token")
    group.add_argument("--top-p", type=float, help="default: 1")
    group.add_argument("--repetition-penalty", type=float, help="default: the model's own")
    group.add_argument("--seed", type=int, help="default: 0")


def add_repair(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("repair")
    group.add_argument("--strategy", choices=STRATEGIES, help="default: verified; none only scores")
    group.add_argument(
        "--repair-budget",
        dest="token_budget",
        type=int,
        metavar="TOKENS",
        help="the most tokens to decode for one answer's repair (default: no limit)",
    )
    group.add_argument("--sites", type=int, help="blocks to clamp at once (default: 1)")
    group.add_argument("--rounds", type=int, help="times to check and repair (default: 1)")
    group.add_argument("--start-rivals", type=int, help="other first tokens to try (default: 3)")
    group.add_argument(
        "--culprit-rivals", type=int, help="other tokens to try at the culprit (default: 1)"
    )


def add_judge(parser: ArgumentParser, model_flag: str) -> None:
    judge = parser.add_argument_group("the judge (the rows' text is sent to it)")

    def add(flag: str, name: str | None = None, **details: object) -> None:
        name = name or flag.removeprefix("--").replace("-", "_")
        shown = {} if "choices" in details else {"metavar": name.split("_")[-1].upper()}
        judge.add_argument(flag, dest=f"judge_{name}", **shown | details)  # type: ignore[arg-type]

    add("--base-url", help="an OpenAI-compatible endpoint, ending in /v1")
    add(model_flag, "model", help="the judge's name there")
    add("--api-key-env", help="the variable with the key (default: FLOWJAX_JUDGE_API_KEY)")
    add("--concurrency", type=int, help="requests at once (default: 4)")
    add("--retries", type=int, help="for each request (default: 5)")
    formats = ["json_schema", "json_object", "none"]
    add("--response-format", choices=formats, help="default: json_schema")
    add("--temperature", type=float, help="default: the endpoint's own")
    add("--max-tokens", type=int, help="in a reply (default: the endpoint's own)")


def add_running(parser: ArgumentParser) -> None:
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


def add_hosts(parser: ArgumentParser) -> None:
    hosts = parser.add_argument_group(
        "several hosts (run the same command on each; the first writes)"
    )
    hosts.add_argument(
        "--distributed", action="store_true", help="find the others through Slurm, MPI or Cloud TPU"
    )
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="or name the first host here")
    hosts.add_argument("--num-processes", type=int, metavar="N", help="with --coordinator")
    hosts.add_argument("--process-id", type=int, metavar="I", help="with --coordinator, from 0")
