"""Trains the detector that ships in the wheel, on RAGTruth.

python -m experiments.train_bundled_detector DATA --work runs/bundled

The signatures are kept in the work folder, so a second run only repeats the fit.
"""

import argparse
from pathlib import Path

import flowjax
from flowjax import bundled
from flowjax.cli import summaries
from flowjax.store import store_folder

ABOUT = {
    "data": ["RAGTruth (QA and Summary), with the labels of its human annotators; MIT licence"],
    "limits": (
        "Trained on other models' English answers of a paragraph or so, given a context. It has "
        "not been measured on short answers, closed-book questions or the model's own answers."
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with ragtruth/")
    parser.add_argument("--work", type=Path, required=True, help="where to keep the signatures")
    parser.add_argument("--out", type=Path, default=bundled.DETECTOR)
    args = parser.parse_args()

    if not store_folder(args.work).manifest.is_file():
        flowjax.extract(
            args.data / "ragtruth", args.work, model=bundled.MODEL, dtype="float32", progress=True
        )
    detector = flowjax.train(args.work, progress=True)
    detector.card |= ABOUT
    detector.save(args.out)
    print(summaries.train(detector, args.out))


if __name__ == "__main__":
    main()
