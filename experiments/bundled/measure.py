"""The bundled detector beside the baselines, on each kind of test row that `capture` stored.

python -m experiments.bundled.measure DATA --work runs/bundled
"""

import numpy as np

import flowjax
from experiments.bundled import sets, stores
from flowjax.auditing import kind_of
from flowjax.cli import tables
from flowjax.evaluation.metrics import calibration_error
from flowjax.validator.scoring import score_answers


def chance_error(detector: flowjax.Detector, store: flowjax.SignatureStore) -> float:
    """The mean calibration error on so few rows, were every score the true probability."""
    scored = score_answers(detector.validator, [i.evidence for i in store], flowjax.make_mesh())
    curves = (detector.calibration.curve(kind_of(item)) for item in store)
    scores = np.array([curve(own.logit) for curve, own in zip(curves, scored, strict=True)])
    drawn = np.random.default_rng(0).random((200, len(scores))) < scores
    return np.mean([calibration_error(labels, scores)(np.ones(len(scores))) for labels in drawn])


def main() -> None:
    args = stores.parser(__doc__).parse_args()
    detector, mixed = flowjax.Detector.load(), sets.mixed_sources(args.data)
    parts = {
        "own QA": ("qa-test", lambda _: True),
        "own closed-book": ("closed-book", lambda _: True),
        "RAGTruth": ("ragtruth", lambda _: True),
        "RAGTruth QA": ("ragtruth", lambda row: row["group"].endswith("QA")),
        "RAGTruth QA, sources with a hallucinated answer": (
            "ragtruth",
            lambda row: row["group"].endswith("QA") and row["source_id"] in mixed,
        ),
        "RAGTruth Summary": ("ragtruth", lambda row: row["group"].endswith("Summary")),
        "HaluEval General": ("general", lambda _: True),
    }
    for title, (name, wanted) in parts.items():
        store = flowjax.SignatureStore(args.work / name)
        store = store.subset(
            at for at, i in enumerate(store) if i.row["split"] == "test" and wanted(i.row)
        )
        print(f"\n## {title}: {tables.detection(detector.evaluate(store))}")
        print(f"Calibration error by chance alone: {chance_error(detector, store):.3f}")


if __name__ == "__main__":
    main()
