"""What each command prints when it is done."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowjax.detector import Detector

Outcomes = Mapping[tuple[str, Any], int]


def demo(detector: "Detector", rows: Sequence[dict[str, Any]]) -> str:
    lines = [
        f"Read with {detector.recipe.model}. Scores from {detector.threshold:.2f} are flagged.",
        "",
    ]
    for row in rows:
        answer, culprit = row["answer"], row["culprit"]
        for span in reversed(row["flagged_spans"]):
            answer = f"{answer[: span['start']]}[[{span['text']}]]{answer[span['end'] :]}"
        verdict = "HALLUCINATED" if row["flagged"] else "not flagged"
        truth = "false" if row["label"] else "faithful"
        lines.append(f"{row['id']}: {verdict}, score {row['score']:.2f} (written to be {truth})")
        lines += textwrap.wrap(answer, 100, initial_indent="    ", subsequent_indent="    ")
        if row["flagged"]:
            lines.append("    culprit: token {token} {text!r}, block {block}".format(**culprit))
        lines.append("")
    flagged = Counter(row["label"] for row in rows if row["flagged"])
    totals = Counter(row["label"] for row in rows)
    lines.append(
        f"Flagged {flagged[1]} of {totals[1]} false answers "
        f"and {flagged[0]} of {totals[0]} faithful ones."
    )
    return "\n".join([*lines, _held_out(detector.card["test"])])


def audit(counts: Outcomes, out: Path) -> str:
    flagged = counts.get(("ok", True), 0)
    scored = flagged + counts.get(("ok", False), 0)
    return f"Flagged {flagged} of {scored} scored rows.{_passed_over(counts)} Wrote {out}."


def generate(counts: Outcomes, out: Path) -> str:
    reasons = {reason: count for (status, reason), count in counts.items() if status == "ok"}
    endings = f" (ended by: {_listed(reasons)})" if reasons else ""
    return f"Answered {sum(reasons.values())} rows{endings}.{_passed_over(counts)} Wrote {out}."


def label(counts: Outcomes, out: Path) -> str:
    wrong = counts.get(("ok", 1), 0)
    total = wrong + counts.get(("ok", 0), 0)
    return f"Labelled {wrong} of {total} answers hallucinated.{_passed_over(counts)} Wrote {out}."


def extract(statuses: Mapping[str, int], out: Path) -> str:
    others = _passed_over({(status, None): count for status, count in statuses.items()})
    return f"Stored the signatures of {statuses.get('ok', 0)} rows.{others} Wrote {out}."


def train(detector: "Detector", out: Path) -> str:
    card = detector.card
    sizes = _listed({name: split["rows"] for name, split in card["splits"].items()})
    unused = f" Not used: {_listed(card['unused_rows'])}." if card["unused_rows"] else ""
    chosen = card["validation_auroc_by_epoch"][card["epoch"] - 1]
    return (
        f"Rows: {sizes}.{unused}\n"
        f"Kept epoch {card['epoch']}, with validation AUROC {chosen:.3f}; "
        f"threshold {detector.threshold:.3f}.\n"
        f"{_held_out(card['test'])}\nWrote {out}."
    )


def _held_out(test: Mapping[str, Any]) -> str:
    if "auroc" not in test:
        return "No held-out figures: the test split lacks hallucinated or clean answers."
    aurocs = test["auroc"]
    lines = [f"AUROC on {test['rows']} held-out rows, with 95% intervals:"]
    lines += [
        f"    {name:13}{a['value']:.3f}  ({a['low']:.3f} to {a['high']:.3f})"
        for name, a in aurocs.items()
    ]
    best = max(aurocs, key=lambda name: aurocs[name]["value"])
    if best != "detector":
        lines.append(f"The {best} baseline beats the detector on these rows.")
    return "\n".join(lines)


def _passed_over(counts: Outcomes) -> str:
    others = {status: count for (status, _), count in counts.items() if status != "ok"}
    return f" Passed over: {_listed(others)}." if others else ""


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
