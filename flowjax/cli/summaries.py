"""What each command prints when it is done."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowjax.cli import tables
from flowjax.cli.tally import Tally
from flowjax.data.rows import Row
from flowjax.evaluation.metrics import rate_interval

if TYPE_CHECKING:
    from flowjax.detector import Detector


def demo_audit(detector: "Detector", rows: Sequence[Row]) -> str:
    lines = [f"Answers written elsewhere, read with {detector.recipe.model}:", ""]
    for row in rows:
        answer, culprit = row["answer"], row["culprit"]
        for span in reversed(row["flagged_spans"]):
            answer = f"{answer[: span['start']]}[[{span['text']}]]{answer[span['end'] :]}"
        verdict = "HALLUCINATED" if row["flagged"] else "not flagged"
        truth = "false" if row["label"] else "faithful"
        lines.append(f"{row['id']}: {verdict}, score {row['score']:.2f} (written to be {truth})")
        lines.append(_indented(answer))
        if row["flagged"]:
            lines.append("    culprit: token {token} {text!r}, block {block}".format(**culprit))
        lines.append("")
    flagged = Counter(row["label"] for row in rows if row["flagged"])
    totals = Counter(row["label"] for row in rows)
    lines.append(
        f"Flagged {flagged[1]} of {totals[1]} false answers "
        f"and {flagged[0]} of {totals[0]} faithful ones."
    )
    return "\n".join(lines)


def demo_repair(rows: Sequence[Row]) -> str:
    lines = ["", "The model's own answers, checked as it writes them:"]
    for row in rows:
        lines += ["", f"{row['question']} (right answer: {row['gold']})"]
        lines.append(_indented(f"first ({row['original_score']:.2f}): {row['original_answer']}"))
        if row["repair"]["action"] == "replaced":
            lines.append(_indented(f"REPAIRED ({row['score']:.2f}): {row['answer']}"))
        else:
            lines.append(_indented("left as it was"))
    return "\n".join([*lines, "", "A repair is a likelier answer, and can itself be wrong."])


def audit(tally: Tally, out: Path) -> str:
    lines = [_flagged(tally.flagged, tally.scored) + _passed_over(tally.of("status"))]
    if unfamiliar := tally.of("out_of_distribution")["True"]:
        lines.append(
            f"{unfamiliar} rows are unlike the detector's training data; trust their scores less."
        )
    return "\n".join([*lines, f"Wrote {out}. To read it: flowjax report {out} --out report.html"])


def gate(tally: Tally, limit: float) -> str:
    if not tally.scored:
        return "Failed: no row was scored, so none is known to be clean."
    return f"Failed: the flagged rate is above {100 * limit:g}%."


def refine(tally: Tally, out: Path) -> str:
    actions = tally.of("action")
    tried = actions["replaced"] + actions["kept"]
    return (
        f"Tried to repair {tried} answers, and replaced {actions['replaced']}.\n{audit(tally, out)}"
    )


def report(totals: Mapping[str, Any], out: Path) -> str:
    overall = totals["overall"]
    rate = _flagged(overall["flagged"], overall["scored"])
    return f"{rate}{_passed_over(totals['not_scored'])} Wrote {out}."


def generate(tally: Tally, out: Path) -> str:
    reasons = {name: count for name, count in tally.of("stop_reason").items() if name != "None"}
    endings = f" (ended by: {tables.listed(reasons)})" if reasons else ""
    return f"Answered {tally.scored} rows{endings}.{_passed_over(tally.of('status'))} Wrote {out}."


def label(tally: Tally, out: Path) -> str:
    statuses, wrong = tally.of("label_status"), tally.of("label")["1"]
    done = f"Labelled {wrong} of {statuses['ok']} answers hallucinated."
    return f"{done}{_passed_over(statuses)} Wrote {out}."


def extract(statuses: Mapping[str, int], out: Path) -> str:
    done = f"Stored the signatures of {statuses.get('ok', 0)} rows."
    return f"{done}{_passed_over(statuses)} Wrote {out}."


def train(detector: "Detector", out: Path) -> str:
    card = detector.card
    sizes = tables.listed({name: split["rows"] for name, split in card["splits"].items()})
    unused = f" Not used: {tables.listed(card['unused_rows'])}." if card["unused_rows"] else ""
    chosen = card["validation_auroc_by_epoch"][card["epoch"] - 1]
    return (
        f"Rows: {sizes}.{unused}\nKept epoch {card['epoch']}, with validation AUROC {chosen:.3f}.\n"
        f"Test split: {tables.detection(card['test'])}\nWrote {out}."
    )


def calibrate(detector: "Detector", out: Path) -> str:
    used, budget = detector.card["recalibrated"], detector.card["false_alarm_budget"]
    return (
        f"Calibrated on {used['rows']} rows, {used['hallucinated']} of them hallucinated, for "
        f"{100 * budget:g}% false alarms. Evaluate it on other rows. Wrote {out}."
    )


def run(results: Mapping[str, Any]) -> str:
    experiment = results["experiment"]
    parts = [f"Detection on the test split: {tables.detection(results['detection'])}"]
    if experiment["labels"] == "supplied":
        parts.append(
            "These are the data set's own answers and labels, not the model's. "
            "Nothing could label a repair, so there is no refinement table."
        )
    elif results["refinement"]:
        table = tables.refinement(results["refinement"])
        parts.append(f"Refinement on the test split, labelled by {experiment['labels']}:\n{table}")
    return "\n\n".join([*parts, f"Wrote results.json and report.html in {experiment['out']}."])


def _flagged(flagged: int, scored: int) -> str:
    if (rate := rate_interval(flagged, scored)) is None:
        return "No row was scored."
    spread = f"{rate['value']:.1%}; 95% interval {rate['low']:.1%} to {rate['high']:.1%}"
    return f"Flagged {flagged} of {scored} scored rows ({spread})."


def _passed_over(statuses: Mapping[str, int]) -> str:
    others = {status: count for status, count in statuses.items() if status != "ok"}
    return f" Passed over: {tables.listed(others)}." if others else ""


def _indented(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    ")
