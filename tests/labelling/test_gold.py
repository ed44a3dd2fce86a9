import pytest

import flowjax
from flowjax.cli.main import main
from flowjax.labelling.gold import gives_gold
from tests.support.rows import read_lines, write_lines


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("It was ZOLA’s idea.", "Zola"),
        ("Émile Zola", "emile zola"),
        ("a Beatles song", "The Beatles"),
        ("twenty-one years", "21 years"),
        ("about 1,500m", "1500"),
        ("a beekeeper", "bee keeper"),
        ("herons", "heron"),
        ("Mercury", "Mercury (planet)"),
        ("a dove", "pigeons or doves"),
        ("Peru and Chile", "Chile & Peru"),
        ("首都は東京です", "東京"),
        ("Yes, no doubt.", "yes"),
        ("The answer is no.", "No"),
        ("Option A.", "A"),
        ("1990-1995", "1995"),
    ],
)
def test_other_ways_to_write_the_gold_match(answer, gold):
    assert gives_gold(answer, ["something else", gold])


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("a party", "art"),
        ("1945", "19"),
        ("3.14", "3"),
        ("1 or 2, say 1 2", "12"),
        ("-5 degrees", "5"),
        ("twenty-one", "one"),
        ("C++", "C"),
        ("Chile", "Chile and Peru"),
        ("a planet", "Mercury (planet)"),
        ("Yes, no doubt.", "no"),
        ("There is no record of it.", "no"),
        ("No. Some would say yes.", "yes"),
        ("It is a trick: B.", "A"),
        ("anything", "???"),
    ],
)
def test_near_misses_do_not(answer, gold):
    assert not gives_gold(answer, [gold])


def test_the_command_labels_rows_and_keeps_what_was_there(tmp_path, capsys):
    rows = [
        {"answer": "Paris.", "gold": ["Lutetia", "Paris"], "Label": 1, "spans": [[0, 5]]},
        {"answer": "Rome", "gold": '["Paris"]'},
        {"answer": 42, "gold": 42},
        {"answer": "Rome"},
        {"answer": " ", "gold": "Paris"},
    ]
    source, out = write_lines(tmp_path / "rows", rows), tmp_path / "out"
    assert main(["label", str(source), "--by", "gold", "--out", str(out)]) == 0
    assert (
        "1 of 3 answers hallucinated. Passed over: 1 no_gold, 1 no_answer"
        in capsys.readouterr().out
    )
    results = read_lines(out)
    assert [row["label"] for row in results] == [0, 1, 0, None, None]
    assert (results[0]["original_Label"], results[0]["original_spans"]) == (1, [[0, 5]])
    assert results == flowjax.label(rows) and sorted(tmp_path.iterdir()) == [out, source]
