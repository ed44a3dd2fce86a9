"""Rows with a planted signal, and files to put them in."""

import json

import numpy as np

WORDS = ["the", "river", "is", "blue", "and", "hill", "green"]
PLANTED = "@#@#@#"
QUICK = {
    "flow": {"window_length": 2, "window_stride": 1, "rank": 4, "calibration_positions": 64},
    "training": {"epochs": 25, "batch_rows": 8, "learning_rate": 0.01},
}


def words(random, count):
    return " ".join(random.choice(WORDS, count))


def planted_rows(count, seed=0):
    """Pairs of answers to one question. The hallucinated one holds `PLANTED`."""
    random, rows = np.random.default_rng(seed), []
    for index in range(count):
        if index % 2 == 0:
            prompt = {"question": f"what is {seed}-{index}?", "context": words(random, 12)}
        start, rest = words(random, random.integers(1, 5)), words(random, random.integers(1, 5))
        spans = [[len(start) + 1, len(start) + 1 + len(PLANTED)]] * (index % 2)
        answer = " ".join([start, *[PLANTED] * (index % 2), rest])
        rows.append({"id": index, **prompt, "answer": answer, "label": index % 2, "spans": spans})
    return rows


def mixed_rows(count, seed=0, longest=150):
    random = np.random.default_rng(seed)
    sizes = np.exp(random.uniform(0, np.log(longest), (count, 2))).astype(int)
    return [
        {"id": index, "question": words(random, a), "answer": words(random, b)}
        for index, (a, b) in enumerate(sizes)
    ]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    with path.open(encoding="utf-8") as lines:
        return [json.loads(line, parse_constant=refuse) for line in lines]


def scores(results):
    return np.array([row["score"] for row in results])
