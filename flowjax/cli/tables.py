"""Figures as plain-text tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from flowjax.evaluation.repairs import CHANGES

Figures = Mapping[str, Any]


def detection(metrics: Figures) -> str:
    """An evaluation's figures, with its warnings last."""
    lines = [f"{metrics['rows']} rows, {metrics['hallucinated']} hallucinated (95% intervals)."]
    if "auroc" in metrics:
        titles = {"auroc": "AUROC", "auprc": "AUPRC", "token_auroc": "token AUROC"}
        titles["recall_at_budget"] = f"recall at {metrics['false_alarm_budget']:.0%} false alarms"
        keys = [key for key in titles if key in metrics]
        rows = [
            [name, *(figure(metrics[key].get(name)) for key in keys)] for name in metrics["auroc"]
        ]
        lines += ["", table(["", *(titles[key] for key in keys)], rows)]
    parts = {"all": metrics, **metrics["groups"]} | {
        k: metrics[k] for k in ["unseen"] if k in metrics
    }
    keys = [
        key
        for key in ("accuracy", "recall", "false_alarms", "calibration_error", "span_f1")
        if key in metrics
    ]
    rows = [
        [name, part["rows"], figure(part.get("auroc", {}).get("detector"))]
        + [figure(part.get(key), brackets=False) for key in keys]
        for name, part in parts.items()
    ]
    lines += ["", table(["", "rows", "AUROC", *(key.replace("_", " ") for key in keys)], rows), ""]
    if metrics["not_scored"]:
        lines.append(f"Not scored: {listed(metrics['not_scored'])}.")
    return "\n".join([*lines, *metrics["warnings"]]).rstrip()


def refinement(strategies: Mapping[str, Figures]) -> str:
    """The paper's refinement table."""
    rows = [
        [
            name,
            figure(own["wrong_before"], brackets=False),
            figure(own["wrong_after"], brackets=False),
        ]
        + [figure(own["relative_cut"]), *(own[change] for change in CHANGES)]
        + [
            f"{own['characters_before']:.0f} to {own['characters_after']:.0f}",
            own["tokens_decoded"],
        ]
        for name, own in strategies.items()
    ]
    return table(
        ["", "wrong before", "after", "relative cut", *CHANGES, "characters", "tokens a row"], rows
    )


def figure(found: Figures | None, brackets: bool = True) -> str:
    if found is None:
        return "-"
    return f"{found['value']:.3f}" + f" ({found['low']:.3f} to {found['high']:.3f})" * brackets


def table(titles: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    # Group names are users' text, and must not steer the terminal.
    cells = [
        [c if (c := str(cell)).isprintable() else repr(c) for cell in row]
        for row in [titles, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
