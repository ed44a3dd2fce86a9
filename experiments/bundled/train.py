"""Fits the detector that ships in the wheel to the stores of `capture`.

python -m experiments.bundled.train DATA --work runs/bundled
"""

from pathlib import Path

import flowjax
from experiments.bundled import stores
from flowjax import bundled
from flowjax.cli import summaries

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


if __name__ == "__main__":
    main()
