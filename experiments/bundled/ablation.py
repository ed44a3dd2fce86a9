"""What each channel adds, transfer, wider frames and the paper's preset, as mean AUROCs over seeds.

python -m experiments.bundled.ablation DATA --work runs/bundled

To keep the fits short, they train on RAGTruth and a third of the own QA questions, for a few
epochs. The preset and wider frames need the model, and get fewer rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import flowjax
from experiments.benchmarks.bench import PAPER
from experiments.bundled import sets, stores
from flowjax import bundled
from flowjax.data.examples import labelled_examples
from flowjax.fitting import make_sample, outcomes
from flowjax.validator.selection import auroc
from flowjax.validator.training import fit_validator

OWN, QA, SUMMARY = GROUPS = "own QA", "RAGTruth QA", "RAGTruth Summary"
EPOCHS, QUESTIONS = 4, 1000
FEW = {"train": 240, "validation": 60, "test": 200}  # own answers, without rivals
DEFAULT = flowjax.load_config({"training": {"epochs": EPOCHS}})


def usable(items: Sequence) -> list:
    """Labelled pairs. Each row names its split."""
    return [(e, items[e.row_number]) for e in labelled_examples([item.row for item in items])]


def aurocs(
    pairs: list, config: flowjax.Config, trained: Sequence[str], split: str, mixed: set
) -> list[float]:
    train, validation = (
        [
            make_sample(e, item)
            for e, item in pairs
            if e.split == name and item.row["group"] in trained
        ]
        for name in ("train", "validation")
    )
    mesh = flowjax.make_mesh()
    validator = fit_validator(train, validation, config.validator, config.training, mesh).validator
    held_out = [(example, item) for example, item in pairs if example.split == split]
    results = list(
        zip(outcomes(validator, held_out, mesh), (i.row for _, i in held_out), strict=True)
    )
    found = []
    for group in GROUPS:
        own = [
            o
            for o, row in results
            if row["group"] == group and (group != QA or row["source_id"] in mixed)
        ]
        found.append(
            auroc(np.array([o.label for o in own]), np.array([o.scored.logit for o in own]))
        )
    tokens = [
        (o.token_labels, o.scored.events.max(axis=1))
        for o, _ in results
        if o.token_labels is not None
    ]
    return [*found, auroc(*map(np.concatenate, zip(*tokens, strict=True))) if tokens else np.nan]


def reading(channels: Sequence[str], config: flowjax.Config = DEFAULT) -> flowjax.Config:
    return replace(config, validator=replace(config.validator, channels=tuple(channels)))


def read_again(items: list, config: flowjax.Config, folder: Path) -> list:
    flowjax.extract([item.row for item in items], folder, model=bundled.MODEL, config=config)
    return usable(flowjax.SignatureStore(folder))


def main() -> None:
    parser = stores.parser(__doc__)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=["channels", "transfer", "frames", "paper"])
    args = parser.parse_args()
    opened = stores.open_stores(args.work, lambda row: row["group"] in GROUPS)
    items, mixed = [item for store in opened for item in store], sets.mixed_sources(args.data)
    firsts = [item for item in items if item.row["group"] == OWN and not item.row["rival"]]
    few = [
        i
        for split, count in FEW.items()
        for i in [i for i in firsts if i.row["split"] == split][:count]
    ]
    later = {f"qa-{line}" for line in sets.QA["train"][QUESTIONS:]}
    pairs = usable([item for item in items if item.row.get("id") not in later])
    channels, longer = DEFAULT.validator.channels, flowjax.load_config({"training": {"epochs": 12}})

    def show(
        name: str, pairs: list, config: flowjax.Config, trained: Sequence[str] = GROUPS
    ) -> None:
        seeded = (
            replace(config, training=replace(config.training, seed=s)) for s in range(args.seeds)
        )
        found = np.array([aurocs(pairs, each, trained, args.split, mixed) for each in seeded])
        cells = ("" if np.isnan(c).any() else f"{c.mean():.3f} ± {c.std():.3f}" for c in found.T)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    def wanted(part: str) -> bool:
        return args.only is None or part in args.only

    print(f"| | {' | '.join(GROUPS)} | RAGTruth tokens |")
    if wanted("channels"):
        show("The default", pairs, DEFAULT)
        for name in channels:
            show(f"Without `{name}`", pairs, reading([c for c in channels if c != name]))
        show("Signatures alone", pairs, reading(["signatures"]))
        show(
            "Signatures alone, on all own QA",
            usable([i for i in items if i.row["group"] == OWN]),
            reading(["signatures"], longer),
        )
    if wanted("transfer"):
        show("Trained on own QA alone", pairs, DEFAULT, [OWN])
        show("Trained on RAGTruth alone", pairs, DEFAULT, [QA, SUMMARY])
    if wanted("frames"):
        wide = flowjax.load_config({"flow": {"rank": 32, "competitors": 32}}, longer)
        for rank, own in [(8, usable(few)), (32, read_again(few, wide, args.work / "wide"))]:
            show(f"Few rows: the default, rank {rank}", own, longer)
            show(f"Few rows: signatures alone, rank {rank}", own, reading(["signatures"], longer))
    if wanted("paper"):
        capped = replace(PAPER, training=replace(PAPER.training, epochs=EPOCHS))
        show("Few rows: the paper's preset", read_again(few, capped, args.work / "paper"), capped)


if __name__ == "__main__":
    main()
