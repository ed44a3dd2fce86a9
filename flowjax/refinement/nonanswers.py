"""Recognises text that answers nothing, which a detector would be glad to call clean."""

import re

_REFUSAL = re.compile(
    r"\bI(?: do not| don['’]t| cannot| can['’]t| can not| could not| couldn['’]t| am not able to) "
    r"(?:know|have|answer|say|tell|provide|determine|find|help|assist)"
    r"|\bI(?: am|['’]m) (?:sorry|not sure|unable)|\bI apologi[sz]e\b"
    r"|\bunable to (?:answer|determine)"
    r"|\bcannot be (?:answered|determined)|\b(?:no|not enough|insufficient) information\b"
    r"|\b(?:context|text|passage)s? (?:provided |given )?(?:does not|doesn['’]t|do not) "
    r"(?:provide|mention|specify|say|contain|state)"
    r"|\bnot (?:explicitly )?(?:mentioned|specified|provided|stated) in\b|^\W*(?:unknown|n/a)\W*$",
    re.IGNORECASE,
)
# The text ends in one stretch, said four times or more, perhaps cut off in the last.
_LONGEST_LOOP, _LOOP_REPEATS = 120, 4


def is_non_answer(text: str) -> bool:
    """A blank, a loop, or an English refusal."""
    return not re.search(r"\w", text) or bool(_REFUSAL.search(text)) or _loops(text.strip())


def _loops(text: str) -> bool:
    for period in range(1, min(_LONGEST_LOOP, len(text) // _LOOP_REPEATS) + 1):
        # A short stretch must fill 12 characters, so that "1,000,000" is no loop.
        tail = text[-max(_LOOP_REPEATS * period, 12) :]
        if len(tail) >= 12 and tail[period:] == tail[:-period]:
            return True
    return False
