import json
import subprocess
import sys

import pytest

from flowjax import SignatureStore
from flowjax.cli.main import main
from tests.support.rows import QUICK, planted_rows, read_lines, write_lines

FLOAT32 = ["--dtype", "float32"]


def run(*words):
    return main(list(map(str, words)))


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_lines(tmp_path / "rows.jsonl", planted_rows(80))


def test_the_commands_chain(rows, tiny, tmp_path, capsys):
    (tmp_path / "quick.yaml").write_text(json.dumps(QUICK))
    model = ["--model", tiny("text"), *FLOAT32]
    assert run("train", rows, *model, "--config", "quick.yaml", "--out", "detector") == 0
    assert "word_overlap" in capsys.readouterr().out
    assert run("generate", rows, *model, "--max-new-tokens", 4, "--out", "answers.jsonl") == 0
    for _ in range(2):  # its own output may be replaced
        assert (
            run(
                "audit",
                "answers.jsonl",
                "--detector",
                "detector",
                *FLOAT32,
                "--out",
                "new/audit.jsonl",
            )
            == 0
        )
    printed = capsys.readouterr()
    assert "Auditing" in printed.err and "Flagged" in printed.out
    results = read_lines(tmp_path / "new/audit.jsonl")
    assert [row["id"] for row in results] == list(range(80))
    assert all(row["stop_reason"] and "score" in row for row in results)

    assert (
        run("extract", rows, "--detector", "detector", *FLOAT32, "--out", "store", "--quiet") == 0
    )
    assert len(SignatureStore("store")) == 80
    assert run("train", "store", "--config", "quick.yaml", "--out", "detector", "--quiet") == 0
    assert "%" not in capsys.readouterr().err


def test_bad_rows_give_valid_json_and_exit_0(rows, detector_path, tmp_path):
    rows.write_text(
        '{"question": "q", "answer": "a", "x": NaN}\n'
        '{"cut\n{"question": "q", "answer": "\\ud800"}\n'
    )
    assert run("audit", rows, "--detector", detector_path, *FLOAT32, "--out", "out.jsonl") == 0
    results = read_lines(tmp_path / "out.jsonl")
    assert [row["status"] for row in results] == ["ok", "invalid_row", "invalid_row"]
    assert results[1]["unreadable"] == '{"cut' and results[2]["answer"] == "\ud800"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.jsonl --out out.jsonl", "No such file"),
        ("rows.jsonl --out ./rows.jsonl", "is the input"),
        ("rows.jsonl --out notes.txt", "not this command's output"),
        ("rows.jsonl --out .", "not a regular file"),
        ("rows.jsonl --out out.jsonl --batch-size 0", "at least 1"),
        ("rows.jsonl --out out.jsonl --mesh 4x4", "needs 16 devices"),
        ("rows.jsonl --out out.jsonl --mesh wide", "Cannot read the mesh"),
        ("rows.jsonl --out out.jsonl --process-id 1", "together"),
    ],
)
def test_bad_usage_exits_2_and_changes_nothing(
    rows, detector_path, tmp_path, capsys, words, message
):
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run("audit", "--detector", detector_path, *words.split()) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def python(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout


def test_help_and_the_data_layer_need_no_jax():
    script = (
        "import sys; sys.modules['jax'] = None; import flowjax.data.readers, flowjax.data.batching;"
        "from flowjax.cli.main import main; main(['--help'])"
    )
    assert "audit" in python(script)


def test_importing_everything_changes_no_jax_setting_and_needs_no_torch():
    script = (
        "import sys, jax; sys.modules['torch'] = None; before = dict(jax.config.values);"
        "from flowjax import *; print(before.items() <= jax.config.values.items())"
    )
    assert python(script).strip() == "True"


@pytest.mark.hub
def test_the_demo_runs_the_bundled_detector(capsys):
    assert run("demo") == 0
    printed = capsys.readouterr().out
    assert printed.count(", score ") == 12 and "culprit: token" in printed
    assert "Carla Munoz directed" in printed.partition("REPAIRED")[2]


def test_a_spreadsheet_goes_from_audit_to_report(rows, detector_path, tmp_path, capsys):
    lines = [f"{r['question']};{r['context']};{r['answer']};{r['label']}" for r in read_lines(rows)]
    text = "\r\n".join(["\ufeffExport", "Question;Context;Reply;Label", *lines])
    (tmp_path / "sheet.csv").write_text(text, "utf-8", newline="")
    given = ["sheet.csv", "--column", "answer=reply", "--detector", detector_path, *FLOAT32]
    assert run("audit", *given, "--out", "audit.jsonl", "--fail-above", "90%") == 0
    assert run("audit", *given, "--out", "audit.jsonl", "--fail-above", 0.1) == 3
    assert run("calibrate", *given, "--out", "tuned", "--false-alarm-rate", "20%") == 0
    for _ in range(2):
        assert run("evaluate", *given, "--out", "metrics.json") == 0
        assert run("report", "audit.jsonl", "--metrics", "metrics.json", "--out", "page.html") == 0
    assert "training data, so the figures flatter it" in capsys.readouterr().out
    assert "hidden state probe" in (tmp_path / "page.html").read_text("utf-8")
    assert run("report", "sheet.csv", "--out", "other.html") == 2
    assert "has no verdict" in capsys.readouterr().err


def test_self_checked_answers_can_be_refined_and_labelled(rows, detector_path, tmp_path, capsys):
    write_lines(rows, [{"question": f"why {at}?", "gold": "blue"} for at in range(3)])
    given = ["--detector", detector_path, *FLOAT32, "--max-new-tokens", 5]
    assert run("generate", rows, *given, "--out", "checked.jsonl") == 2
    assert (
        run(
            "generate", rows, *given, "--self-check", "--repair-budget", 9, "--out", "checked.jsonl"
        )
        == 0
    )
    assert all(
        row["repair"]["tokens_decoded"] <= 9 for row in read_lines(tmp_path / "checked.jsonl")
    )
    assert (
        run("refine", "checked.jsonl", *given, "--strategy", "paper", "--out", "refined.jsonl") == 0
    )
    assert run("label", "refined.jsonl", "--by", "gold", "--out", "labelled.jsonl") == 0
    assert "of 3 answers hallucinated" in capsys.readouterr().out
