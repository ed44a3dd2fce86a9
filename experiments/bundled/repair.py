"""The refinement table of the bundled detector, on the test answers that `capture` stored.

python -m experiments.bundled.repair DATA --work runs/bundled

Each strategy's rows are kept in the work folder; delete them after training again.
"""

import flowjax
from experiments.bundled import stores
from flowjax.cli import tables
from flowjax.data.rows import read_golds
from flowjax.evaluation.repairs import repair_figures, repairs_of
from flowjax.labelling.gold import MATCHES
from flowjax.refinement.settings import STRATEGIES


def main() -> None:
    parser = stores.parser(__doc__)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES[:-1])
    parser.add_argument("--rows", type=int, help="the first so many")
    args = parser.parse_args()

    rows = [item.row for item in flowjax.SignatureStore(args.work / "qa-test")][: args.rows]
    detector = flowjax.Detector.load()
    for strategy in args.strategies:
        path = args.work / f"refined-{strategy}.jsonl"
        if not path.is_file():
            flowjax.write_rows(detector.refine(rows, strategy=strategy, progress=True), path)
        refined = list(flowjax.read_rows(path))[: len(rows)]
        new = [row for row in refined if row["repair"]["action"] == "replaced"]
        repairs = repairs_of(rows, refined, flowjax.label(new, match="plain"))
        # Repeating such a question's words, or saying "not", is enough to contain the gold.
        strict = [
            repair
            for repair, row in zip(repairs, rows, strict=True)
            if not MATCHES["plain"](f"{row['question']} yes no", read_golds(row))
        ]
        parts = {strategy: repairs, f"of {len(strict)} with no gold in the question": strict}
        print(tables.refinement({n: repair_figures(part) for n, part in parts.items()}), flush=True)


if __name__ == "__main__":
    main()
