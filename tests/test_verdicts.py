import base64

import numpy as np

from flowjax.validator.calibration import Calibration
from flowjax.validator.scoring import Scored
from flowjax.verdicts import verdict


def judge(pieces, high):
    """`high` lists the (token, block) events that get a high logit, weakest first."""
    ends = np.cumsum([len(piece) for piece in pieces])
    offsets = np.stack([ends - [len(piece) for piece in pieces], ends], axis=1)
    events = np.full((len(pieces), 2), -9.0)
    for rank, event in enumerate(high):
        events[event] = 3 + rank
    return verdict("".join(pieces), offsets, Scored(3.0, events, 1.0), "qa/short", Calibration())


def test_spans_are_whole_words_at_the_right_occurrence():
    found = judge(
        ["lor", "ries", " and", " lor", "ries", " too", ".", "東", "京"], [(8, 0), (5, 0), (4, 1)]
    )
    assert found["culprit"] == {"token": 4, "block": 1, "start": 15, "end": 19, "text": "ries"}
    assert [(span["start"], span["text"]) for span in found["flagged_spans"]] == [
        (12, "lorries too"),
        (25, "京"),
    ]


def test_a_flagged_answer_always_has_a_span():
    assert judge(["a", " b"], [])["flagged_spans"][0]["text"] == "a b"


def test_a_long_answers_grid_is_pooled_and_keeps_its_peak():
    grid = judge([" a"] * 300, [(299, 1)])["event_scores"]
    values = np.frombuffer(base64.b64decode(grid["values"]), np.uint8).reshape(-1, 2)
    assert (grid["tokens_per_column"], len(grid["starts"])) == (3, 100)
    assert np.argwhere(values).tolist() == [[99, 1]]
