import copy
import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from experiments.benchmarks.shapes import PAPER_MODELS
from flowjax.errors import ModelError
from flowjax.models.configs import parse_config
from flowjax.models.loading import stored_shapes
from tests.support.checkpoints import TINY_CONFIGS
from tests.support.published import OTHER_MODELS

CONFIGS = PAPER_MODELS | OTHER_MODELS
# A folder of real config.json files can be checked as well.
if folder := os.environ.get("FLOWJAX_MODEL_CONFIGS"):
    files = (path for path in sorted(Path(folder).glob("*.json")) if "generation" not in path.name)
    CONFIGS |= {path.name: json.loads(path.read_text()) for path in files}


@pytest.mark.parametrize("name", CONFIGS)
def test_configs_give_the_tensors_that_transformers_builds(name):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[name])).get_text_config()
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(config)
    prefix = f"{reference.base_model_prefix}."
    expected = {key.removeprefix(prefix): tuple(p.shape) for key, p in reference.named_parameters()}
    assert stored_shapes(parse_config(CONFIGS[name])) == expected


def test_mistrals_window_is_4096_when_absent_and_none_when_null():
    absent = {"model_type": "mistral"}
    assert parse_config(absent).patterns[0].window == 4096
    assert parse_config(absent | {"sliding_window": None}).patterns[0].window is None


@pytest.mark.parametrize("alias", ["su", "yarn"])
def test_phis_older_names_for_longrope(alias):
    fields = copy.deepcopy(TINY_CONFIGS["phi3"])
    fields["rope_scaling"]["type"] = alias
    assert parse_config(fields) == parse_config(TINY_CONFIGS["phi3"])


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("llama", {"model_type": "mixtral"}, "mixtral"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "Quantised.*awq"),
        ("llama", {"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, "spiral"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2.0, "mscale": 0.7}}, "mscale"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu2"}, "relu2"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"num_local_experts": 8}, "num_local_experts"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_size": "wide"}, "not a valid llama config"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, change, named):
    with pytest.raises(ModelError, match=named):
        parse_config(TINY_CONFIGS[name] | change)


def test_a_nested_quantisation_config_is_refused():
    text = TINY_CONFIGS["gemma3"] | {"quantization_config": {"quant_method": "fp8"}}
    with pytest.raises(ModelError, match="Quantised"):
        parse_config({"model_type": "gemma3", "text_config": text})
