"""Bias-centred states against raw ones, on RAGTruth's QA sources that have a hallucinated answer.

python -m experiments.compare_states DATA --work runs/states
"""

import argparse
from pathlib import Path

import numpy as np

import flowjax


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with ragtruth/")
    parser.add_argument("--work", type=Path, required=True, help="where to keep the signatures")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sources", type=int, default=48)
    parser.add_argument("--splits", type=int, default=3)
    args = parser.parse_args()

    rows = [row for row in flowjax.read_rows(args.data / "ragtruth") if row["group"] == "QA"]
    sources = sorted({row["source_id"] for row in rows if row["label"]})[: args.sources]
    rows = [row for row in rows if row["source_id"] in sources]
    model = flowjax.LanguageModel(args.model)
    print(f"{len(rows)} answers to {len(sources)} sources")
    for states in ("normalised", "raw"):
        store = args.work / states
        flowjax.extract(rows, store, model=model, config={"flow": {"states": states}})
        configs = [
            {
                "validator": {"channels": ["signatures"]},
                "training": {"seed": seed, "test_share": 0.3},
            }
            for seed in range(args.splits)
        ]
        tests = [flowjax.train(store, config=config).card["test"] for config in configs]
        for scorer in tests[0]["auroc"]:
            values = [test["auroc"][scorer]["value"] for test in tests]
            print(
                f"{states:11}{scorer:19} mean AUROC {np.mean(values):.3f} of {values}", flush=True
            )


if __name__ == "__main__":
    main()
