"""Rows a second of a whole audit, beside a bare `transformers` forward pass over the same rows.

python -m experiments.benchmarks.audit DATA
"""

import argparse
import random
from functools import partial
from pathlib import Path

from flax import nnx

import flowjax
from experiments.benchmarks.peer import Peer
from experiments.benchmarks.timing import best_rates, machine, print_rates, timed
from flowjax.data.rows import Row
from flowjax.recipe import Recipe


def workloads(data: Path, short: int, long: int) -> dict[str, list[Row]]:
    """One answer to each prompt, so that no context is shared."""
    choose = random.Random(0)
    pairs = {row["question"]: row for row in flowjax.read_rows(data / "halueval/qa_data.json")}
    sources = {row["source_id"]: row for row in flowjax.read_rows(data / "ragtruth")}
    return {
        "HaluEval QA": choose.sample(list(pairs.values()), short),
        "RAGTruth": choose.sample(list(sources.values()), long),
    }


def untrained_detector(model: flowjax.LanguageModel, rows: list[Row]) -> flowjax.Detector:
    """It does a trained one's work, and flags every row, which is the slower case."""
    recipe = Recipe.calibrate(model, flowjax.Config(), rows[:4], progress=False)
    validator = flowjax.Validator(model.arch.blocks, rngs=nnx.Rngs(0))
    return flowjax.Detector(recipe, validator, threshold=0.0, card={}).use(model)


def compare(
    detector: flowjax.Detector, peers: dict[str, Peer], rows: list[Row], rounds: int
) -> None:
    ids = [detector.extractor.encode(row).tokens.tolist() for row in rows]
    first, _ = timed(partial(detector.audit, rows))
    print(
        f"  {len(rows)} rows, {sum(map(len, ids))} tokens; "
        f"with compilation, the first audit took {first:.1f} s"
    )

    rivals = {f"flowjax {detector.extractor.model.dtype}": lambda: len(detector.audit(rows))}
    # Neighbours in length, as the peer's batches will be.
    probe = sorted(ids, key=len)[len(ids) // 4 :][: max(4, len(ids) // 4)]
    sizes = [size for size in (1, 4, 16, 64) if size <= len(probe)]
    for dtype, peer in peers.items():
        peer.forward(probe[:1], 1)
        tried = best_rates({size: partial(peer.forward, probe, size) for size in sizes}, 1)
        size = max(tried, key=tried.get)
        rivals[f"transformers {dtype}, batch {size}"] = partial(peer.forward, ids, size)
    print_rates(best_rates(rivals, rounds), "rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with halueval/ and ragtruth/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", help="flowjax's (default: its own choice)")
    parser.add_argument("--peer-dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--short-rows", type=int, default=64)
    parser.add_argument("--long-rows", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    print(f"{args.model} on {machine()}")
    work = workloads(args.data, args.short_rows, args.long_rows)
    detector = untrained_detector(
        flowjax.LanguageModel(args.model, dtype=args.dtype), work["HaluEval QA"]
    )
    peers = {dtype: Peer(args.model, dtype) for dtype in args.peer_dtypes}
    for name, rows in work.items():
        print(name)
        compare(detector, peers, rows, args.rounds)


if __name__ == "__main__":
    main()
