"""Answer tokens a second of greedy generation, beside `transformers`' `generate`.

python -m experiments.benchmarks.generate DATA
"""

import argparse
import random
from functools import partial
from pathlib import Path

import flowjax
from experiments.benchmarks.peer import Peer
from experiments.benchmarks.timing import best_rates, machine, print_rates, timed
from flowjax.data.rows import Row, read_request


def mixed_prompts(data: Path, count: int) -> list[Row]:
    """In equal parts: questions with a context, closed-book questions, and open requests."""
    choose = random.Random(0)
    files = [
        "halueval/qa_questions.jsonl",
        "nq_open/NQ-open.dev.jsonl",
        "halueval/general_data.json",
    ]
    samples = [choose.sample(list(flowjax.read_rows(data / file)), count) for file in files]
    return [samples[index % 3][index] for index in range(count)]


def compare(
    model: flowjax.LanguageModel,
    peers: dict[str, Peer],
    rows: list[Row],
    sizes: list[int],
    budget: int,
    rounds: int,
) -> None:
    def ours() -> int:
        answers = flowjax.generate_answers(rows, model, max_new_tokens=budget)
        return sum(len(row["answer_ids"]) for row in answers)

    ids = [model.encode_prompt(read_request(row), "auto") for row in rows]
    first, tokens = timed(ours)
    print(
        f"{len(rows)} prompts, {sum(map(len, ids))} tokens in and {tokens} out; "
        f"with compilation, the first run took {first:.1f} s"
    )
    rivals = {f"flowjax {model.dtype}": ours}
    for dtype, peer in peers.items():
        peer.generate(ids[:1], 1, 2, model.stop_ids)
        for size in sizes:
            rivals[f"transformers {dtype}, batch {size}"] = partial(
                peer.generate, ids, size, budget, model.stop_ids
            )
    print_rates(best_rates(rivals, rounds), "tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with halueval/ and nq_open/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", help="flowjax's (default: its own choice)")
    parser.add_argument("--peer-dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--peer-batch-sizes", nargs="+", type=int, default=[16, 32, 64])
    parser.add_argument("--prompts", type=int, default=256, help="1 gives one long answer")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()

    print(f"{args.model} on {machine()}")
    model = flowjax.LanguageModel(args.model, dtype=args.dtype)
    peers = {dtype: Peer(args.model, dtype) for dtype in args.peer_dtypes}
    story = [{"question": "Write a long story about a lighthouse keeper."}]
    if args.prompts == 1:
        compare(model, peers, story, [1], args.max_new_tokens, args.rounds)
    else:
        rows = mixed_prompts(args.data, args.prompts)
        compare(model, peers, rows, args.peer_batch_sizes, args.max_new_tokens, args.rounds)


if __name__ == "__main__":
    main()
