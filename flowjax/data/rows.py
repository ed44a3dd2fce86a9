"""What a row's fields mean, and why a row may not be usable."""

import ast
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from numbers import Number
from typing import Any

import numpy as np

Row = Mapping[str, Any]

_LONGEST_LIST_CELL = 4 << 20


class Status(StrEnum):
    """`ok`, or why a row was passed over."""

    OK = "ok"
    INVALID_ROW = "invalid_row"
    NO_QUESTION = "no_question"
    NO_ANSWER = "no_answer"
    TOO_LONG = "too_long"
    NOT_FINITE = "not_finite"
    NO_GOLD = "no_gold"
    UNJUDGED = "unjudged"


class RowError(Exception):
    """One row cannot be used. It gets a status, and the run goes on."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class UnreadableRow(dict[str, Any]):
    """Stands in for input that is not an object, and keeps it for the output."""

    def __init__(self, reason: str, status: Status = Status.INVALID_ROW, **fields: Any) -> None:
        super().__init__(fields)
        self.reason, self.status = reason, status


@dataclass(frozen=True)
class Request:
    """What the model was asked."""

    task: str
    question: str = ""
    context: str = ""
    history: tuple[tuple[str, str], ...] = ()  # (role, text) of the turns before the question


def as_row(value: Any) -> Row:
    if isinstance(value, Mapping):
        return value
    return UnreadableRow(f"A row must be an object, not {type(value).__name__}.", unreadable=value)


def field(row: Row, name: str) -> Any:
    """A field in any letter case; None where it is absent, null or a data frame's NaN."""
    if isinstance(row, UnreadableRow):
        raise RowError(row.status, row.reason)
    if name not in row:
        matches = [key for key in row if str(key).strip().lower() == name]
        if len(matches) > 1:
            raise RowError(Status.INVALID_ROW, f"The fields {matches} could each be {name!r}.")
        if not matches:
            return None
        name = matches[0]
    value = row[name]
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value


def is_blank(value: Any) -> bool:
    if isinstance(value, list | tuple | np.ndarray):
        return getattr(value, "ndim", 1) > 0 and not len(value)
    return (
        value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()
    )


def list_field(row: Row, name: str) -> Any:
    """A field that may hold a list which went through a spreadsheet cell, as JSON or Python."""
    value = field(row, name)
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("[") and len(value) < _LONGEST_LIST_CELL:
        for parse in (json.loads, _python_list):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value if value.strip() else None


def _python_list(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of stray backslashes
        return ast.literal_eval(text)


def read_request(row: Row) -> Request:
    context, turns = "\n\n".join(_texts(row, "context")), _turns(row)
    if turns and turns[-1][0] == "assistant":
        turns.pop()
    if turns and turns[-1][0] != "user":
        raise RowError(Status.INVALID_ROW, "The turn before the answer must be the user's.")
    question = turns.pop()[1] if turns else _text(field(row, "question"), "question")
    if not question.strip() and not context:
        fields = ", ".join(map(str, row))
        raise RowError(
            Status.NO_QUESTION, f"The row has no question, messages or context; it has: {fields}."
        )

    if not question.strip():
        task = "summarization"
    elif turns or field(row, "task") == "dialogue":
        task = "dialogue"
    else:
        task = "qa" if context else "general"
    return Request(task, question, context, tuple(turns))


def read_answer(row: Row) -> str:
    """The `answer` field, or else a closing assistant turn of `messages`."""
    value = field(row, "answer")
    if is_blank(value) and (turns := _turns(row)) and turns[-1][0] == "assistant":
        value = turns[-1][1]
    answer = _text(value, "answer")
    if not answer.strip():
        raise RowError(Status.NO_ANSWER, "The answer is missing or blank.")
    return answer


def read_golds(row: Row) -> list[str]:
    """The right answers, any one of which will do."""
    return _texts(row, "gold")


def _text(value: Any, name: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str | Number):
        raise RowError(Status.INVALID_ROW, f"{name} must be text, not {type(value).__name__}.")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError as error:
        raise RowError(Status.INVALID_ROW, f"{name} holds half of a surrogate pair.") from error


def _texts(row: Row, name: str) -> list[str]:
    """The parts of a field that may be one text or a list, without the blank ones."""
    value, listed = field(row, name), list_field(row, name)
    if isinstance(listed, list) and all(isinstance(part, str) for part in listed):
        value = listed
    parts = value if isinstance(value, list | tuple) else [value]
    return list(filter(None, (_text(part, name).strip() for part in parts)))


def _turns(row: Row) -> list[tuple[str, str]]:
    messages = list_field(row, "messages") or []
    if not isinstance(messages, Sequence) or not all(
        isinstance(turn, Mapping) and isinstance(field(turn, "role"), str) for turn in messages
    ):
        raise RowError(Status.INVALID_ROW, "messages must be a list of {role, content} objects.")
    return [
        (_text(field(turn, "role"), "role").lower(), _content(field(turn, "content")))
        for turn in messages
    ]


def _content(content: Any) -> str:
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and "text" in part for part in content
    ):
        return "\n".join(_text(part["text"], "A message's content") for part in content)
    return _text(content, "A message's content")
