"""Greedy generation beside `transformers`' `generate`, and what checking and repair add to it."""

from functools import partial

import flowjax
from experiments.benchmarks.bench import Bench
from experiments.benchmarks.timing import best_times, warm_up
from flowjax.data.rows import Row, read_request

BUDGET = 128


def plain(bench: Bench) -> None:
    story = [{"question": "Write a long story about a lighthouse keeper."}]
    compare(bench, story, [1], bench.rounds)
    compare(bench, bench.mixed_prompts(256), [32, 64], 1)


def compare(bench: Bench, rows: list[Row], batch_sizes: list[int], rounds: int) -> None:
    """Rounding makes the two sides' texts differ, so the ratio is of tokens a second."""
    model, tokens = bench.model, {}
    ids = [model.encode_prompt(read_request(row), "auto") for row in rows]

    def ours() -> None:
        answers = flowjax.generate_answers(rows, model, max_new_tokens=BUDGET)
        tokens[0] = sum(len(row["answer_ids"]) for row in answers)

    def theirs(size: int) -> None:
        tokens[size] = bench.peer.generate(ids, size, BUDGET, model.stop_ids)

    compiling = warm_up(ours)
    bench.peer.generate(ids[:1], 1, 2, model.stop_ids)
    seconds = best_times({0: ours} | {size: partial(theirs, size) for size in batch_sizes}, rounds)
    rates = {size: tokens[size] / seconds[size] for size in seconds}
    best = max(batch_sizes, key=rates.get)
    print(
        f"{len(rows)} prompts: {rates[0]:.0f} tokens/s, {rates[0] / rates[best]:.2f}x the peer "
        f"(batch {best}); compiled in {compiling:.0f} s",
        flush=True,
    )


def self_checked(bench: Bench) -> None:
    """Repair's cost follows from its threshold, so only a trained detector's is of interest."""
    rows, detector = bench.sample(bench.read("halueval/qa_questions.jsonl"), 192), bench.detector
    write = partial(flowjax.generate_answers, rows, bench.model, max_new_tokens=32)
    rivals = {"scoring": partial(detector.generate, rows, max_new_tokens=32, strategy="none")}
    answers = write()
    if detector.calibration.repair:
        rivals["refining the file"] = partial(detector.refine, answers)
    for work in rivals.values():
        work()
    seconds = best_times({"plain": write} | rivals, bench.rounds)
    print(f"{len(rows)} questions, generated in {seconds['plain']:.1f} s")
    for name in rivals:
        print(f"{name}: {seconds[name] / seconds['plain']:.2f} times as long", flush=True)
