"""Whole processes, with their imports, loading and peak memory."""

import json
from typing import Any

import flowjax
from experiments.benchmarks.audit import fastest_batch_sizes
from experiments.benchmarks.bench import SHORT, Bench
from experiments.benchmarks.processes import Process, run_module
from flowjax.data.rows import Row, read_request


def side_by_side(bench: Bench) -> None:
    extractor, model = bench.detector.extractor, bench.model
    for count in (4, 256):
        rows = bench.rows(SHORT, count)
        ids = [extractor.encode(row).tokens.tolist() for row in rows]
        size = fastest_batch_sizes(bench.peer, ids[:64])[0]
        _compare(bench, f"audit, {len(rows)} rows", _audit(bench, rows), "forward", [ids, size])
    for count in (1, 64):
        rows = bench.mixed_prompts(count)
        ids = [model.encode_prompt(read_request(row), "auto") for row in rows]
        words = ["generate", *_files(bench, "generate", rows), "--model", model.name]
        _compare(
            bench,
            f"generate, {len(rows)} prompts",
            words,
            "generate",
            [ids, 32, 128, model.stop_ids],
        )


def start_up(bench: Bench) -> None:
    print(f"flowjax --help: {min(_run(bench, 'flowjax', '--help') for _ in range(3))}")
    first, programs = _run(bench, "flowjax", "demo"), _compiled(bench)
    second = _run(bench, "flowjax", "demo")
    print(
        f"flowjax demo: {first}; again: {second}, with {_compiled(bench) - programs} compilations"
    )


def scaling(bench: Bench) -> None:
    few, many = (_audit(bench, bench.rows(SHORT, count), f"audit-{count}") for count in (100, 1000))
    for words in (few, many):  # so that neither compiles
        _run(bench, "flowjax", *words)
    small, large = _run(bench, "flowjax", *few), _run(bench, "flowjax", *many)
    print(
        f"audit: {small}; of ten times the rows: {large}, which is "
        f"{large.seconds / small.seconds:.1f} times as long and "
        f"{large.gigabytes / small.gigabytes - 1:+.0%} in memory"
    )
    long_row(bench)


def long_row(bench: Bench) -> None:
    text = " ".join(row["context"] for row in bench.read("halueval/qa_questions.jsonl")[:200])
    codec = bench.model.codec
    row = {
        "context": codec.decode(codec.encode_answer(text, "plain").ids[:7750]),
        "answer": text[:800],
    }
    tokens = len(bench.detector.extractor.encode(row).tokens)
    print(f"one row of {tokens} tokens: {_run(bench, 'flowjax', *_audit(bench, [row]))}")


def _compare(bench: Bench, title: str, words: list[Any], method: str, arguments: list[Any]) -> None:
    job = {"model": bench.model.name, "dtype": bench.model.dtype.name, "method": method}
    (bench.scratch / "job.json").write_text(json.dumps(job | {"arguments": arguments}))
    first, ours = _run(bench, "flowjax", *words), _run(bench, "flowjax", *words)
    theirs = _run(bench, "experiments.benchmarks.peer", bench.scratch / "job.json")
    print(
        f"{title}: {ours} ({first.seconds:.0f} s the first time); the peer {theirs}; "
        f"{theirs.seconds / ours.seconds:.2f}x",
        flush=True,
    )


def _audit(bench: Bench, rows: list[Row], name: str = "audit") -> list[Any]:
    bench.detector.save(bench.scratch / "detector")
    return ["audit", *_files(bench, name, rows), "--detector", bench.scratch / "detector"]


def _files(bench: Bench, name: str, rows: list[Row]) -> list[Any]:
    flowjax.write_rows(rows, source := bench.scratch / f"{name}.jsonl")
    return [source, "--out", source.with_suffix(".out"), "--dtype", bench.model.dtype.name]


def _run(bench: Bench, module: str, *words: Any) -> Process:
    return run_module(bench.scratch, module, *words)


def _compiled(bench: Bench) -> int:
    return len(list(bench.scratch.glob("compiled/*-cache")))
