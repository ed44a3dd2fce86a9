import errno
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from flowjax import Detector, SignatureStore
from flowjax.cli.main import main
from flowjax.data import journal
from flowjax.data.writing import sole_writer
from tests.support.rows import QUICK, planted_rows, read_lines, write_lines

# Dies with half of a line written, which is the worst moment.
KILLED = """
import os, signal, sys
from flowjax.data import journal
import flowjax.streaming
flowjax.streaming.chunk_rows = lambda: 8
append, left = journal.append, int(sys.argv[1])
def dying(file, data):
    global left
    if (left := left - 1) < 0:
        append(file, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    append(file, data)
journal.append = dying
from flowjax.cli.main import main
main(sys.argv[2:])
"""


@pytest.fixture
def words(detector_path, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("flowjax.streaming.chunk_rows", lambda: 8)
    write_lines(tmp_path / "rows.jsonl", [row | {"gold": "blue"} for row in planted_rows(30)])
    (tmp_path / "quick.yaml").write_text(json.dumps(QUICK | {"training": {"epochs": 2}}))
    model, detector = ["--model", str(tiny("text"))], ["--detector", str(detector_path)]
    options = {
        "audit": detector,
        "extract": detector,
        "refine": [*detector, "--max-new-tokens", "6"],
        "generate": [*model, "--max-new-tokens", "6", "--temperature", "1"],
        "train": [*model, "--config", "quick.yaml"],
    }

    def command(name, out):
        given = ["--by", "gold"] if name == "label" else [*options[name], "--dtype", "float32"]
        return [name, "rows.jsonl", *given, "--quiet", "--out", out]

    return command


def counted_appends(monkeypatch, fail_after=None, error=None):
    """The list of writes, which `error` cuts short."""
    written = []

    def append(file, data):
        if len(written) == fail_after:
            file.write(data[: len(data) // 2])
            raise error
        written.append(file.write(data))

    for module in ("flowjax.data.journal", "flowjax.store"):
        monkeypatch.setattr(f"{module}.append", append)
    return written


def test_a_run_killed_three_times_has_each_row_once_with_its_unbroken_score(words, tmp_path):
    assert main(words("audit", "unbroken")) == 0
    for rows, total in [(0, 0), (11, 11), (13, 24)]:
        killed = subprocess.run([sys.executable, "-c", KILLED, str(rows), *words("audit", "out")])
        assert killed.returncode == -signal.SIGKILL and not (tmp_path / "out").exists()
        assert next(tmp_path.glob(".out.run-*")).read_bytes().count(b"\n") == total
    assert main(words("audit", "out")) == 0
    assert (tmp_path / "out").read_bytes() == (tmp_path / "unbroken").read_bytes()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("audit", OSError(errno.ENOSPC, "No space left on device")),
        ("generate", KeyboardInterrupt()),
        ("label", OSError(errno.ENOSPC, "No space left on device")),
        ("refine", KeyboardInterrupt()),
        ("extract", OSError(errno.ENOSPC, "No space left on device")),
        ("train", KeyboardInterrupt()),
    ],
)
def test_each_command_goes_on_after_a_full_disk_or_ctrl_c(
    words, tmp_path, monkeypatch, name, error
):
    whole = counted_appends(monkeypatch)
    assert main(words(name, "unbroken")) == 0
    counted_appends(monkeypatch, len(whole) * 2 // 3, error)
    assert main(words(name, "out")) == 1
    rest = counted_appends(monkeypatch)
    assert main(words(name, "out")) == 0 and 0 < len(rest) < len(whole) / 2
    read = {
        "extract": lambda path: [(item.row, item.evidence) for item in SignatureStore(path)],
        "train": lambda path: Detector.load(path).identity(),
    }.get(name, read_lines)
    np.testing.assert_equal(read(tmp_path / "out"), read(tmp_path / "unbroken"))


@pytest.mark.parametrize("change", ["input", "detector"])
def test_a_changed_input_or_detector_is_never_mixed_in(
    words, detector, tmp_path, monkeypatch, caplog, change
):
    counted_appends(monkeypatch, 20, KeyboardInterrupt())
    assert main(words("audit", "out")) == 1
    other = []
    if change == "input":
        write_lines(tmp_path / "rows.jsonl", planted_rows(30, seed=1))
    else:
        detector.recalibrate(planted_rows(30, seed=1)).save("other")
        other = ["--detector", "other"]
    written = counted_appends(monkeypatch)
    assert main(words("audit", "out") + other) == 0
    assert len(written) == 30 and "starts from the top" in caplog.text


def test_two_runs_cannot_write_one_output(words, tmp_path, capsys):
    with journal.open_journal(tmp_path / "out", "another run"):
        assert main(words("audit", "out")) == 2
    with sole_writer(tmp_path / "folder/.lock", tmp_path / "folder"):
        assert [main(words(name, "folder")) for name in ("extract", "train")] == [2, 2]
    assert capsys.readouterr().err.count("Another run is writing") == 3
