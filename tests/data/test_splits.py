from collections import Counter

from flowjax.data.examples import labelled_examples


def splits(rows):
    return [
        e.split
        for e in labelled_examples([{"answer": "a", "label": 0} | row for row in rows], 0.2, 0.2, 0)
    ]


def test_rows_linked_by_question_context_or_source_stay_together():
    rows = [
        row
        for i in range(50)
        for row in (
            {"question": f"q{i}", "context": f"c{i}"},
            {"question": f"other {i}", "context": f"C{i} "},
            {"question": f"q{i}", "context": f"second {i}", "source_id": i},
            {"question": f"unrelated {i}", "source_id": i},
        )
    ]
    found = splits(rows)
    assert all(len(set(found[start : start + 4])) == 1 for start in range(0, 200, 4))
    assert Counter(found) == {"train": 128, "validation": 32, "test": 40}
    assert splits(rows[::-1]) == found[::-1]


def test_one_instruction_or_one_manual_does_not_make_one_source():
    for rows in (
        [{"question": "Summarise.", "context": f"c{i}"} for i in range(50)],
        [{"question": f"q{i}", "context": "the manual"} for i in range(50)],
    ):
        assert Counter(splits(rows)) == {"train": 32, "validation": 8, "test": 10}


def test_a_files_own_split_is_honoured():
    found = splits(
        [{"question": f"q{i}", "split": "Test" if i < 5 else "train"} for i in range(55)]
    )
    assert found[:5] == ["test"] * 5 and Counter(found[5:]) == {"train": 40, "validation": 10}
