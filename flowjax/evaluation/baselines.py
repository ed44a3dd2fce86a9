"""Scores that need no model. As with the detector, higher means more likely hallucinated."""

import re

from flowjax.data.rows import Row, read_answer, read_request


def answer_length(row: Row) -> float:
    return len(read_answer(row))


def unshared_words(row: Row) -> float:
    """One minus word overlap: the share of the answer's words that the prompt does not hold."""
    request = read_request(row)
    prompt = " ".join([request.context, request.question, *(text for _, text in request.history)])
    known, words = set(_words(prompt)), _words(read_answer(row))
    return sum(word not in known for word in words) / max(len(words), 1)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


BASELINES = {"length": answer_length, "word_overlap": unshared_words}
