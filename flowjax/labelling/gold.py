"""Whether an answer gives a gold answer, allowing for the ways that one thing is written."""

import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Literal

Match = Literal["lenient", "plain"]

# A number with its separators; one character of a script without spaces; or a word, as in C++.
_WORD = re.compile(
    r"(?:(?<![\w-])-)?\d+(?:,\d{3})*(?:\.\d+)?"
    r"|[\u3040-\u30ff\u3400-\u9fff]"
    r"|[^\W\d_\u3040-\u30ff\u3400-\u9fff]+(?:\+\+|#)?"
)
_ARTICLES = {"a", "an", "the"}
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = {word: value for value, word in enumerate(_UNITS.split())}
_NUMBERS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
# "Yes" anywhere, but "no" only where it stands alone: not in "no one" or "there is no record".
_YES_OR_NO = re.compile(
    r"\b(yes)\b|\b(no)\b(?=\s*(?:[^\w\s]|$)|\s+(?:it|he|she|they)\b)", re.IGNORECASE
)


def gives_gold(answer: str, golds: Sequence[str]) -> bool:
    """Whether the answer holds any of the gold answers, as whole words."""
    said = _words(answer, keep_articles=False)
    for gold in golds:
        if (wanted := _words(gold, keep_articles=True)) in (["yes"], ["no"]):
            first = _YES_OR_NO.search(answer)
            found = first is not None and [first[0].lower()] == wanted
        elif set(wanted) <= _ARTICLES:  # such as option "A", which only its case tells from "a"
            found = re.search(rf"(?<!\w){re.escape(gold.strip())}(?!\w)", answer) is not None
        else:
            found = any(
                all(_holds(said, _words(part, keep_articles=False)) for part in parts)
                for parts in _readings(gold)
            )
        if found:
            return True
    return False


def contains_gold(answer: str, golds: Sequence[str]) -> bool:
    """The usual benchmark rule: containment, ignoring case, punctuation and articles."""

    def normalised(text: str) -> str:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return " ".join(re.sub(r"\b(a|an|the)\b", " ", bare).split())

    return any(normalised(gold) in normalised(answer) for gold in golds if normalised(gold))


MATCHES = {"lenient": gives_gold, "plain": contains_gold}


def _readings(gold: str) -> Iterator[list[str]]:
    """Lists of parts; an answer that holds all the parts of one list is right."""
    yield [gold]
    for option in re.split(r"\s+or\s+", re.sub(r"\(.*?\)", " ", gold)):
        yield re.split(r",\s+(?:and\s+)?|\s+(?:and|&)\s+", option, flags=re.IGNORECASE)


def _words(text: str, keep_articles: bool) -> list[str]:
    letters = unicodedata.normalize("NFKD", text.casefold())
    plain = re.sub(r"['’]s\b|[\u0300-\u036f]", "", letters)
    words: list[str] = []
    spelled_tens = False
    for word in _WORD.findall(plain.replace("&", " and ")):
        value = _NUMBERS.get(word)
        if value is not None and spelled_tens and 0 < value < 10:
            words.append(str(int(words.pop()) + value))
        elif value is not None:
            words.append(str(value))
        elif keep_articles or word not in _ARTICLES:
            words.append(word.replace(",", ""))
        spelled_tens = value is not None and value >= 20
    return words


def _holds(said: list[str], wanted: list[str]) -> bool:
    """Spaces between letters do not count ("bee keeper"), and nor does a plural ending."""
    target = _joined(wanted)
    forms = {target}
    if len(target) > 3 and target[-1].isalpha():
        forms |= {target + "s", target + "es", target.removesuffix("s")}
    for start in range(len(said) if target else 0):
        for end in range(start + 1, len(said) + 1):
            run = _joined(said[start:end])
            if run in forms:
                return True
            if len(run) > len(target) + 2:
                break
    return False


def _joined(words: list[str]) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words))
