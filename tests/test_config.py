from pathlib import Path

import pytest

from flowjax import ValidatorSettings, load_config, load_experiment
from flowjax.errors import ConfigError

CONFIGS = Path(__file__).parents[1] / "configs"


def test_the_papers_preset_is_the_papers_method():
    config = load_config(CONFIGS / "paper.yaml")
    flow, validator, training = config.flow, config.validator, config.training
    assert (config.prompt, flow.scope, flow.centre, flow.states) == (
        "plain",
        "answer",
        "median",
        "normalised",
    )
    assert (flow.window_length, flow.window_stride, flow.competitors, flow.rank) == (8, 4, 8, 8)
    assert validator == ValidatorSettings("flat", ("signatures",), 128, 256, 0.1, 256, "max")
    assert (training.learning_rate, training.weight_decay, training.clip_norm) == (3e-5, 1e-2, 1)
    assert (training.batch_rows, training.epochs, training.use_spans) == (64, 300, False)


def test_the_default_file_holds_the_defaults():
    assert load_config(CONFIGS / "default.yaml") == load_config()


def test_every_task_and_model_of_the_paper_has_an_experiment():
    paper = [load_experiment(path) for path in CONFIGS.glob("paper/*.yaml")]
    assert len({(each.model, each.data) for each in paper}) == 20
    assert {each.detector_config() for each in paper} == {load_config(CONFIGS / "paper.yaml")}
    small = [load_experiment(path) for path in CONFIGS.glob("small/*.yaml")]
    assert len({each.out for each in paper + small}) == 24


def test_yaml_as_people_type_it(tmp_path):
    (tmp_path / "c.yaml").write_bytes(
        b"\xef\xbb\xbfflow:\r\ntraining:\r\n  learning_rate: 3e-5\r\n"
    )
    assert load_config(tmp_path / "c.yaml").training.learning_rate == 3e-5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"flwo": {}}, "Unknown key flwo. Did you mean flow"),
        ({"training": {"lr": 1}}, "Unknown key training.lr"),
        ({"flow": {"scope": "batch"}}, "flow.scope must be one of"),
        ({"flow": {"rank": 2.5}}, "flow.rank must be a whole number"),
        ({"flow": {"rank": 0}}, "rank must be above 0"),
        ({"flow": {"quadrature_nodes": 4}}, "odd"),
        ({"flow": 3}, "flow must be a mapping"),
        ({"training": {"test_share": 1}}, "test_share"),
        ({"training": {"use_spans": 1}}, "true or false"),
    ],
)
def test_unknown_keys_and_bad_values_are_errors(fields, message):
    with pytest.raises(ConfigError, match=message):
        load_config(fields)
