"""From a validator's logits to the fields that an audit writes."""

import base64
import re
from typing import Any

import numpy as np
from jaxtyping import Int

from flowjax.data.rows import Status
from flowjax.validator.calibration import Calibration
from flowjax.validator.scoring import Scored

Offsets = Int[np.ndarray, "token 2"]

# A longer answer's grid is pooled down to this many columns.
_GRID_COLUMNS = 128
# Between two letters or digits, leaving out the scripts that put no spaces between words.
_LETTER = r"[^\W\u0e00-\u0eff\u2e80-\u9fff]"
_INSIDE_WORD = re.compile(f"(?<={_LETTER})(?={_LETTER})")


def no_verdict(status: Status, detail: str) -> dict[str, Any]:
    nothing = dict.fromkeys(["score", "flagged", "culprit"])
    return {"status": status.value, "status_detail": detail, **nothing, "flagged_spans": []}


def verdict(
    answer: str, offsets: Offsets, scored: Scored, kind: str, calibration: Calibration
) -> dict[str, Any]:
    token, block = map(int, np.unravel_index(scored.events.argmax(), scored.events.shape))
    curve = calibration.curve(kind)
    score = float(curve(scored.logit))

    def span(first: int, last: int) -> dict[str, Any]:
        start, end = int(offsets[first, 0]), int(offsets[last, 1])
        if text := answer[start:end].strip():
            start = answer.index(text, start)
            end = start + len(text)
        return {"start": start, "end": end, "text": answer[start:end]}

    fields = {
        "status": Status.OK.value,
        "score": score,
        "flagged": score >= curve.threshold,
        "flag_threshold": curve.threshold,
        "out_of_distribution": calibration.unfamiliar(kind, scored.novelty),
        "culprit": {"token": token, "block": block, **span(token, token)},
        "flagged_spans": [],
    }
    if score < curve.threshold:
        return fields
    event_scores = calibration.tokens(scored.events)
    token_scores = event_scores.max(axis=1)
    # An answer can be flagged as a whole though no single token passes the tokens' threshold.
    marked = token_scores >= min(calibration.tokens.threshold, token_scores.max())
    runs = _runs(marked, offsets, answer)
    spans = [span(a, b) | {"score": float(token_scores[a : b + 1].max())} for a, b in runs]
    return fields | {"flagged_spans": spans, "event_scores": _quantised(event_scores, offsets)}


def _runs(marked: np.ndarray, offsets: np.ndarray, answer: str) -> list[tuple[int, int]]:
    """(first, last) token of each run of words that have a marked token."""
    starts_word = [
        token == 0 or not (start < offsets[token - 1, 1] or _INSIDE_WORD.match(answer, start))
        for token, start in enumerate(offsets[:, 0])
    ]
    words = np.cumsum(starts_word)
    edges = np.flatnonzero(np.diff(np.isin(words, words[marked]), prepend=False, append=False))
    return list(zip(edges[::2], edges[1::2] - 1, strict=True))


def _quantised(scores: np.ndarray, offsets: np.ndarray) -> dict[str, Any]:
    step = -(-len(scores) // _GRID_COLUMNS)
    firsts = np.arange(0, len(scores), step)
    pooled = np.rint(255 * np.maximum.reduceat(scores, firsts)).astype(np.uint8)
    return {
        "blocks": scores.shape[1],
        "tokens_per_column": step,
        "starts": offsets[firsts, 0].tolist(),
        "values": base64.b64encode(pooled.tobytes()).decode(),
    }
