import json
import shutil
import subprocess
import sys
from unittest.mock import MagicMock

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub import errors as hub_errors
from safetensors.numpy import load_file, save_file

import flowjax
from flowjax.errors import ModelError
from flowjax.models import loading
from tests.support.checkpoints import random_ids, reference_model

IDS = random_ids(1, 8)


def edited_copy(source, tmp_path, edit):
    folder = shutil.copytree(source, tmp_path / "model")
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.fixture
def sharded(tiny, tmp_path):
    reference_model(tiny("phi3")).to(torch.bfloat16).save_pretrained(
        tmp_path, max_shard_size="20KB"
    )
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    return tmp_path


def test_sharded_bfloat16_loads_without_torch_or_a_tokenizer(sharded):
    save_file({"stray": np.zeros(1)}, sharded / "consolidated.safetensors")
    script = (
        "import sys; sys.modules['torch'] = None; import flowjax, numpy;"
        f"print(numpy.asarray(flowjax.load_model(sys.argv[1])({IDS.tolist()})).tolist())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, sharded], capture_output=True, check=True
    )
    expected = reference_model(sharded)(torch.tensor(IDS)).logits.detach()
    np.testing.assert_allclose(json.loads(printed.stdout), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "phi3"])
def test_reading_in_small_chunks_changes_nothing(tiny, monkeypatch, name):
    whole = flowjax.load_model(tiny(name))(IDS)
    monkeypatch.setattr(loading, "_CHUNK_VALUES", 100)
    np.testing.assert_array_equal(flowjax.load_model(tiny(name))(IDS), whole)


def test_gpt2_loads_without_its_prefix_and_with_old_mask_buffers(tiny, tmp_path):
    def old_form(tensors):
        bare = {name.removeprefix("transformer."): value for name, value in tensors.items()}
        return bare | {"h.0.attn.bias": np.ones((1, 1, 4, 4), np.uint8)}

    folder = edited_copy(tiny("gpt2"), tmp_path, old_form)
    np.testing.assert_array_equal(
        flowjax.load_model(folder)(IDS), flowjax.load_model(tiny("gpt2"))(IDS)
    )


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_wins_over_the_tie_unless_it_is_a_copy(tiny, tmp_path, factor):
    def add_head(tensors):
        return tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}

    model = flowjax.load_model(edited_copy(tiny("llama3"), tmp_path, add_head))
    assert model.arch.tied_head == (factor == 1)
    np.testing.assert_allclose(
        model(IDS), factor * flowjax.load_model(tiny("llama3"))(IDS), atol=1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "norm.weight is missing"),
        ({"model.layers.0.self_attn.sinks": np.zeros(4)}, "sinks is unexpected"),
        ({"model.norm.weight": np.zeros(7)}, r"has shape \(7,\)"),
        ({"model.norm.weight": np.zeros(32, np.int8)}, "I8. Quantised"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tiny, tmp_path, change, message):
    def edit(tensors):
        return {name: value for name, value in (tensors | change).items() if value is not None}

    with pytest.raises(ModelError, match=message):
        flowjax.load_model(edited_copy(tiny("llama"), tmp_path, edit))


def test_a_half_downloaded_model_says_what_to_do(sharded):
    shard = sorted(sharded.glob("model-*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ModelError, match=f"{shard.name} is damaged or half downloaded.*again"):
        flowjax.load_model(sharded)
    shard.unlink()
    with pytest.raises(ModelError, match=f"has no {shard.name}.*download the model again"):
        flowjax.load_model(sharded)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (hub_errors.GatedRepoError("403", response=MagicMock()), "is gated.*hf auth login"),
        (hub_errors.RepositoryNotFoundError("404", response=MagicMock()), "Check the spelling"),
        (hub_errors.LocalEntryNotFoundError("offline"), "the connection"),
    ],
)
def test_a_model_that_cannot_be_downloaded_says_what_to_do(monkeypatch, error, advice):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", MagicMock(side_effect=error))
    with pytest.raises(ModelError, match=advice):
        flowjax.load_model("someone/something")


def test_a_missing_folder_and_float16_are_refused(tiny, tmp_path):
    with pytest.raises(ModelError, match="neither a folder"):
        flowjax.load_model(tmp_path / "absent")
    with pytest.raises(ModelError, match="no config.json"):
        flowjax.load_model(tmp_path)
    with pytest.raises(ModelError, match="float16 would overflow"):
        flowjax.load_model(tiny("llama"), "float16")
