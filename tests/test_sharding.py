import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import flowjax
from flowjax.models import sharding
from tests.support.rows import QUICK, mixed_rows, planted_rows, read_lines, scores, write_lines
from tests.support.sharded_run import results

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def one_device(tiny):
    return results(tiny("text"), None)


def assert_same_verdicts(found, expected):
    np.testing.assert_allclose(scores(found), scores(expected), atol=1e-4)
    assert [(row["id"], row["culprit"]) for row in found] == [
        (row["id"], row["culprit"]) for row in expected
    ]


@pytest.mark.parametrize(("mesh", "shape"), [("", [4, 1]), ("model=4", [1, 4]), ("2x2", [2, 2])])
def test_four_devices_agree_with_one(tiny, one_device, mesh, shape):
    command = [sys.executable, "-m", "tests.support.sharded_run", tiny("text"), mesh]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    found = json.loads(finished.stdout)
    assert found["mesh"] == shape and found["shard_share"] == 1 / shape[1]
    assert found["answers"] == one_device["answers"]
    for part in ["audit", "checked", "clamped"] if mesh == "2x2" else ["audit"]:
        assert_same_verdicts(found[part], one_device[part])
        assert [row["answer"] for row in found[part]] == [row["answer"] for row in one_device[part]]
    if mesh == "2x2":
        np.testing.assert_allclose(found["own_frames"], one_device["own_frames"], rtol=2e-3)


def test_the_pure_functions_follow_a_callers_own_sharding(tiny):
    script = """
import sys, jax, numpy, flowjax
from flax import nnx
jax.config.update("jax_num_cpu_devices", 4)
model, ids = flowjax.load_model(sys.argv[1]), numpy.arange(32).reshape(4, 8)
norms, validator = model.boundary_norms(), flowjax.Validator(2, rngs=nnx.Rngs(0))
frames = flowjax.fit_frames(flowjax.trace(model, ids).states[0], norms, model.unembedding)
signatures = jax.vmap(lambda *wide: flowjax.flow_signatures(*wide, norms, frames))
score = jax.jit(lambda model, ids: validator(signatures(*flowjax.trace(model, ids))).answer)
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), jax.P("rows"))
    found = score(model, jax.device_put(ids, sharding))
    numpy.testing.assert_allclose(found, score(model, ids), atol=1e-4)
    print(found.addressable_shards[0].data.shape)
"""
    finished = subprocess.run(
        [sys.executable, "-c", script, tiny("llama")], capture_output=True, text=True
    )
    assert finished.stdout.split() == ["(1,)", "(1,)"], finished.stderr


def on_two_hosts(*words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "flowjax", *map(str, words), "--dtype", "float32"]
    command += ["--coordinator", address, "--num-processes", "2", "--process-id"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    hosts = [
        subprocess.Popen([*command, index], cwd=ROOT, env=environment, **options) for index in "01"
    ]
    try:
        printed = [host.communicate(timeout=600)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], printed
    assert ["Wrote" in text for text in printed] == [True, False]


def test_two_processes_agree_with_one(tiny, one_device, tmp_path):
    labelled = write_lines(tmp_path / "labelled.jsonl", planted_rows(30))
    rows, model = write_lines(tmp_path / "rows.jsonl", mixed_rows(7, longest=8)), tiny("text")
    config, detector = tmp_path / "config.yaml", tmp_path / "detector"
    config.write_text(json.dumps(QUICK | {"training": {"epochs": 2}}))

    on_two_hosts("train", labelled, "--model", model, "--config", config, "--out", detector)
    on_two_hosts(
        "audit", rows, "--detector", detector, "--mesh", "model=2", "--out", tmp_path / "audit"
    )
    assert_same_verdicts(read_lines(tmp_path / "audit"), one_device["audit"])
    options = ["--max-new-tokens", 5, "--temperature", 0.8, "--out", tmp_path / "answers"]
    on_two_hosts("generate", rows, "--model", model, *options)
    assert [row["answer_ids"] for row in read_lines(tmp_path / "answers")] == one_device["answers"]


def test_the_default_mesh_splits_a_model_only_as_far_as_memory_needs(monkeypatch):
    monkeypatch.setattr(sharding, "device_memory", lambda: 16)
    monkeypatch.setattr("jax.device_count", lambda: 8)
    monkeypatch.setattr("jax.make_mesh", lambda shape, *_, **__: shape)
    assert [flowjax.make_mesh(None, size) for size in (9, 16, 30, 999)] == [
        (8, 1),
        (4, 2),
        (2, 4),
        (1, 8),
    ]
