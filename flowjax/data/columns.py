"""Adds flowjax's field names to rows that use another tool's. The row's own fields are kept."""

import re
from collections.abc import Mapping
from typing import Any

from flowjax.data.outputs import set_aside, written_by_flowjax
from flowjax.data.rows import Row, UnreadableRow, is_blank
from flowjax.errors import ConfigError, DataError

# Ragas', DeepEval's and SQuAD's names, then everyday ones.
ALIASES = {
    "question": ("user_input", "input", "query", "prompt"),
    "context": ("retrieved_contexts", "contexts", "retrieval_context"),
    "answer": ("response", "actual_output"),
    "gold": ("reference", "ground_truth", "ground_truths", "expected_output", "answers"),
}
FIELDS = (*ALIASES, "messages", "id", "label", "spans", "group", "source_id", "split", "task")

Columns = Mapping[str, str]


def folded(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def check_columns(columns: Columns) -> None:
    if unknown := [name for name in columns if name not in FIELDS]:
        raise ConfigError(f"{unknown[0]!r} is not a field; map to one of {', '.join(FIELDS)}.")


def text_columns(columns: Columns) -> set[str]:
    """The names by which a header is known."""
    names = {*ALIASES, "messages", *(name for names in ALIASES.values() for name in names)}
    return names | {"knowledge", "document", "user_query", *map(folded, columns.values())}


def with_mapped(row: Row, columns: Columns) -> Row:
    """The fields that the user has named columns for."""
    if not columns or isinstance(row, UnreadableRow):
        return row
    own = {folded(name): name for name in row} | {name: name for name in row}
    sources = {field: own.get(name, own.get(folded(name))) for field, name in columns.items()}
    mapped = {field: None if name is None else row[name] for field, name in sources.items()}
    hidden = [name for name in row if sources.get(folded(name), name) != name]
    return set_aside(row, hidden) | {f: v for f, v in mapped.items() if folded(sources[f]) != f}


def with_aliases(row: Row, columns: Columns) -> Row:
    """Raises where two columns could be the answer, since a wrong guess would score a gold one."""
    if isinstance(row, UnreadableRow):
        return row
    own, added = {folded(name): name for name in row}, {}
    for field, aliases in ALIASES.items():
        given = [own[name] for name in aliases if name in own and not is_blank(row[own[name]])]
        if field in columns or not given or (field in own and written_by_flowjax(row)):
            continue
        present = field in own and not is_blank(row[own[field]])
        names = [own[field], *given] if present else given
        if field == "answer" and len({str(row[name]) for name in names}) > 1:
            raise DataError(
                f"both {names[0]!r} and {names[-1]!r} could be the answer to score; "
                f"choose one with --column answer={names[-1]}."
            )
        # In DeepEval, `context` is the ideal one, and `retrieval_context` what the model saw.
        if not present or folded(given[0]) == "retrieval_context":
            added[field] = _texts(row[given[0]])
    if "gold" not in own and _lists_golds(row.get("answer")):  # as in Natural Questions
        added.setdefault("gold", row["answer"])
    if not added:
        return row
    return set_aside(row, [own[field] for field in added if field in own]) | added


def _texts(value: Any) -> Any:
    """SQuAD's answers come with their offsets."""
    if isinstance(value, Mapping) and "text" in value:
        return value["text"]
    if isinstance(value, list) and all(isinstance(x, Mapping) and "text" in x for x in value):
        return [part["text"] for part in value]
    return value


def _lists_golds(answer: Any) -> bool:
    return isinstance(answer, list) and all(isinstance(part, str) for part in answer)
