"""Fits the detector that ships in the wheel to the stores of `capture`, and prints its figures.

python -m experiments.bundled.train DATA --work runs/bundled
"""

from pathlib import Path

import flowjax
from experiments.bundled import sets, stores
from flowjax import bundled
from flowjax.cli import summaries, tables

ABOUT = {
    "data": [
        "The model's own greedy answers to HaluEval QA (MIT), labelled by gold match",
        "Its answers to TriviaQA (by way of EVOUNA) and Natural Questions, labelled likewise",
        "RAGTruth QA and Summary (MIT), with the spans of its human annotators",
        "HaluEval General (MIT), with the labels of its human annotators",
    ],
    "limits": (
        "English only. It is weak on summaries and on open requests with no context, and has not "
        "met dialogue. On the model's own answers, hallucinated means that the gold answer is "
        "missing, which includes right paraphrases and answers cut off at 32 tokens."
    ),
}


def main() -> None:
    parser = stores.parser(__doc__)
    parser.add_argument("--out", type=Path, default=bundled.DETECTOR)
    args = parser.parse_args()

    opened = stores.open_stores(args.work)
    detector = flowjax.train(*opened, model=bundled.MODEL, match="plain", progress=True)
    detector.card |= ABOUT
    detector.save(args.out)
    print(summaries.train(detector, args.out), f"\nRepair: {detector.calibration.repair}")
    for name, part in detector.card["test"]["groups"].items():
        print(name, {scorer: tables.figure(found) for scorer, found in part["auroc"].items()})

    ragtruth, mixed = flowjax.SignatureStore(args.work / "ragtruth"), sets.mixed_sources(args.data)
    parts = {
        "RAGTruth": lambda _: True,
        "RAGTruth's QA sources that have a hallucinated answer": lambda row: (
            row["group"] == "RAGTruth QA" and row["source_id"] in mixed
        ),
    }
    for name, wanted in parts.items():
        rows = (at for at, item in enumerate(ragtruth) if item.row["split"] == "test")
        found = detector.evaluate(ragtruth.subset(at for at in rows if wanted(ragtruth[at].row)))
        print(f"\n{name}: {tables.detection(found)}")


if __name__ == "__main__":
    main()
