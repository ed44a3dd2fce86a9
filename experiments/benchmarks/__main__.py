"""flowjax beside its PyTorch peers, in turn on the same rows.

python -m experiments.benchmarks DATA [--model M] [--only audit generate ...]
"""

import argparse
import tempfile
from pathlib import Path

import flowjax
from experiments.benchmarks import audit, commands, generate, training
from experiments.benchmarks.bench import Bench
from experiments.benchmarks.timing import machine

PARTS = {
    "audit": audit.default_audits,
    "paper": audit.paper_audits,
    "generate": generate.plain,
    "self-check": generate.self_checked,
    "training": training.epochs,
    "commands": commands.side_by_side,
    "start": commands.start_up,
    "scaling": commands.scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--dtype", help="for both sides (default: flowjax's choice)")
    parser.add_argument("--scale", type=float, default=1.0, help="times the usual number of rows")
    parser.add_argument("--rounds", type=int, default=2, help="each side's best round counts")
    parser.add_argument("--seed", type=int, default=0, help="for the choice of rows")
    args = parser.parse_args()

    model = flowjax.LanguageModel(args.model, dtype=args.dtype)
    print(f"{args.model} in {model.dtype} on {machine()}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.data, model, args.scale, args.rounds, args.seed, Path(scratch))
        for name in args.only:
            print(f"\n## {name}", flush=True)
            PARTS[name](bench)


if __name__ == "__main__":
    main()
