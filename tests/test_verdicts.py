import base64

import numpy as np

from flowjax import ValidatorSettings
from flowjax.extraction import Reading
from flowjax.validator.scoring import Scored
from flowjax.verdicts import verdict


def judge(pieces, high, evidence="reading"):
    """`high` lists the (block, position) events that get a high logit, weakest first."""
    ends = np.cumsum([len(piece) for piece in pieces])
    offsets = np.stack([ends - [len(piece) for piece in pieces], ends], axis=1)
    events = np.full((2, len(pieces) + 1), -9.0)
    for rank, event in enumerate(high):
        events[event] = 3 + rank
    reading = Reading({"answer": "".join(pieces)}, np.zeros(0), offsets)
    return verdict(reading, Scored(events.max(), events), ValidatorSettings(evidence=evidence), 0.5)


def test_spans_are_whole_words_at_the_right_occurrence():
    found = judge(
        ["lor", "ries", " and", " lor", "ries", " too", ".", "東", "京"], [(0, 9), (0, 6), (1, 5)]
    )
    assert found["culprit"] == {"token": 4, "block": 1, "start": 15, "end": 19, "text": "ries"}
    assert [(span["start"], span["text"]) for span in found["flagged_spans"]] == [
        (12, "lorries too"),
        (25, "京"),
    ]


def test_the_last_deciding_state_is_about_the_last_token():
    assert judge(["a", " b"], [(0, 2)], "deciding")["culprit"]["token"] == 1


def test_a_long_answers_grid_is_pooled_and_keeps_its_peak():
    grid = judge([" a"] * 300, [(1, 300)])["event_scores"]
    values = np.frombuffer(base64.b64decode(grid["values"]), np.uint8).reshape(-1, 2)
    assert (grid["tokens_per_column"], len(grid["starts"])) == (3, 100)
    assert np.argwhere(values).tolist() == [[99, 1]]
