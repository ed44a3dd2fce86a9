"""The refinement table of the bundled detector, on the test answers that `capture` stored.

python -m experiments.bundled.repair DATA --work runs/bundled
"""

import flowjax
from experiments.bundled import stores
from flowjax.cli import tables
from flowjax.evaluation.repairs import repair_figures, repairs_of
from flowjax.refinement.settings import STRATEGIES


def main() -> None:
    parser = stores.parser(__doc__)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES[:-1])
    parser.add_argument("--rows", type=int, help="the first so many")
    args = parser.parse_args()

    rows = [item.row for item in flowjax.SignatureStore(args.work / "qa-test")][: args.rows]
    detector = flowjax.Detector.load()
    for strategy in args.strategies:
        refined = detector.refine(rows, strategy=strategy, progress=True)
        flowjax.write_rows(refined, args.work / f"refined-{strategy}.jsonl")
        new = [row for row in refined if row["repair"]["action"] == "replaced"]
        repairs = repairs_of(rows, refined, flowjax.label(new, match="plain"))
        print(tables.refinement({strategy: repair_figures(repairs)}), flush=True)


if __name__ == "__main__":
    main()
