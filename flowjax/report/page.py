"""Assembles the page.

Rows lie in it as compressed blocks, which the browser opens only when it shows one of their rows.
That keeps a large page quick, and no text of a row is ever parsed as HTML.
"""

import base64
import gzip
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, UndefinedError

from flowjax.data.batching import chunks
from flowjax.data.readers import Rows, open_rows
from flowjax.data.rows import RowError
from flowjax.data.writing import replacing
from flowjax.errors import DataError
from flowjax.report.entries import Entry, details, read_entry
from flowjax.report.totals import analysis_charts, totals

MARK = '<meta name="generator" content="flowjax">'

_ASSETS = Path(__file__).with_name("assets")
_BLOCK_ROWS = 100
# Contexts share this many characters, so that the page's size has a bound.
_PROMPT_CHARACTERS, _LEAST_PROMPT = 30_000_000, 300
_MALFORMED = (KeyError, TypeError, AttributeError, ValueError, RowError)


def write_report(
    rows: Rows,
    path: str | os.PathLike[str],
    metrics: Mapping[str, Any] | None = None,
    title: str = "Results",
) -> dict[str, Any]:
    """Write the page for audited or refined rows, and give its totals.

    `metrics`, from an evaluation, add the baselines and the paper's analysis.
    """
    page, found = _rendered(rows, metrics, title)
    with replacing(Path(path)) as file:
        file.write(page)
    return found


def render_report(rows: Rows) -> str:
    return _rendered(rows, None, "Results")[0]


def _rendered(
    rows: Rows, metrics: Mapping[str, Any] | None, title: str
) -> tuple[str, dict[str, Any]]:
    entries, blocks = _read(rows)
    groups = {name: at for at, name in enumerate(dict.fromkeys(e.group for e in entries))}
    index = {
        "blockRows": _BLOCK_ROWS,
        "groupNames": list(groups),
        "groups": [groups[entry.group] for entry in entries],
        "scores": [-1 if entry.score is None else round(entry.score, 4) for entry in entries],
        "marks": [e.flagged + 2 * e.unfamiliar + 4 * (e.action == "replaced") for e in entries],
        "labels": [
            -1 if e.first_label is None or e.action == "replaced" else e.first_label
            for e in entries
        ],
    }
    script, found = (_ASSETS / "page.js").read_text("utf-8"), totals(entries)
    templates = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    try:
        return templates.get_template("page.html").render(
            found,
            mark=MARK,
            title=title,
            metrics=metrics,
            analysis=analysis_charts(metrics.get("analysis", {})) if metrics else [],
            index=_packed(index),
            blocks=blocks,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        ), found
    except (UndefinedError, *_MALFORMED) as error:
        if metrics is None:
            raise
        raise DataError(f"The metrics are not as `evaluate` writes them ({error!r}).") from error


def _read(rows: Rows) -> tuple[list[Entry], list[str]]:
    source, count = open_rows(rows)
    if count is None:
        return _read(list(source))
    entries: list[Entry] = []
    blocks, limit = [], max(_LEAST_PROMPT, _PROMPT_CHARACTERS // max(count, 1))
    for chunk in chunks(source, _BLOCK_ROWS):
        shown = []
        for row in chunk:
            try:
                entry = read_entry(row)
                shown.append(details(row, limit))
            except _MALFORMED as error:
                cause = error if isinstance(error, DataError) else f"it is damaged ({error!r})"
                raise DataError(f"Cannot show row {len(entries) + 1}: {cause}.") from error
            entries.append(entry)
        blocks.append(_packed(shown))
    return entries, blocks


def _packed(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()
