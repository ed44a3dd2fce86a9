import json

import pytest

import flowjax
from flowjax.cli.main import main
from flowjax.errors import ConfigError, DataError
from tests.support.rows import QUICK, mixed_rows, planted_rows, write_lines


def experiment_file(folder, tiny, rows, **fields):
    (folder / "quick.yaml").write_text(json.dumps(QUICK | {"training": {"epochs": 2}}))
    data = write_lines(folder / "rows.jsonl", rows)
    given = {"model": str(tiny("text")), "data": str(data), "out": str(folder / "run")}
    (folder / "run.yaml").write_text(json.dumps(given | {"config": "quick.yaml"} | fields))
    return folder / "run.yaml"


def test_a_run_ends_with_the_refinement_table_and_repeats_nothing(
    model, tiny, tmp_path, capsys, monkeypatch
):
    questions = [
        {"question": f"{row['id']} {row['question']}"} for row in mixed_rows(40, longest=4)
    ]
    answers = flowjax.generate_answers(questions, model, max_new_tokens=6)
    rows = [
        q | {"gold": [a["answer"], "wrong"][at % 2]}
        for at, (q, a) in enumerate(zip(questions, answers, strict=True))
    ]
    path = experiment_file(tmp_path, tiny, rows, max_new_tokens=6)
    assert main(["run", str(path), "--dtype", "float32", "--quiet"]) == 0
    assert "random_block" in capsys.readouterr().out
    first = json.loads((tmp_path / "run/results.json").read_bytes())
    assert [table["rows"] for table in first["refinement"].values()] == [
        first["detection"]["rows"]
    ] * 4
    assert first["refinement"]["regenerate"]["unchanged"] == first["detection"]["rows"]

    monkeypatch.delattr("flowjax.language_model.load_weights")
    assert main(["run", str(path), "--dtype", "float32", "--quiet"]) == 0
    assert json.loads((tmp_path / "run/results.json").read_bytes()) == first


def test_supplied_answers_are_said_to_be_so(tiny, tmp_path, capsys):
    path = experiment_file(tmp_path, tiny, planted_rows(40), labels="supplied")
    assert main(["run", str(path), "--dtype", "float32", "--quiet"]) == 0
    assert "not the model's" in capsys.readouterr().out and (tmp_path / "run/report.html").is_file()


def test_a_run_needs_its_judge_named_and_a_folder_of_its_own(tiny, tmp_path):
    path = experiment_file(tmp_path, tiny, planted_rows(4))
    with pytest.raises(ConfigError, match="--base-url"):
        flowjax.run_experiment(flowjax.load_experiment(path, labels="judge"))
    with pytest.raises(DataError, match="not empty"):
        flowjax.run_experiment(flowjax.load_experiment(path, out=str(tmp_path)))
