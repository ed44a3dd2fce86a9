import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import transformers

import flowjax
from flowjax.models import loading
from flowjax.models.configs import parse_config
from tests.support.checkpoints import (
    FAMILIES,
    TINY_CONFIGS,
    random_ids,
    randomise,
    reference_model,
    reference_trace,
    relative_error,
)

TOLERANCE = 1e-4


def worst_error(model, reference, ids):
    """Over the logits, and each block's state and injections taken one at a time."""
    *streams, logits = reference_trace(reference, ids)
    errors = [relative_error(model(ids), logits)]
    for ours, theirs in zip(jax.device_get(flowjax.trace(model, ids)), streams, strict=True):
        assert ours.shape == theirs.shape
        errors += [relative_error(ours[:, b], theirs[:, b]) for b in range(ours.shape[1])]
    return max(errors)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_weights_match_transformers(name):
    text = "The Danube rises in the Black Forest and flows through ten countries to the sea. " * 3
    ids = np.array([transformers.AutoTokenizer.from_pretrained(name)(text).input_ids])
    error = worst_error(flowjax.load_model(name), reference_model(name), ids)
    print(f"{name}: worst relative error {error:.1e}")
    assert error < TOLERANCE


@pytest.mark.parametrize(("name", "tokens"), [*((name, 24) for name in FAMILIES), ("phi3", 16)])
def test_tiny_checkpoints_match_transformers(tiny, name, tokens):
    model, reference = flowjax.load_model(tiny(name)), reference_model(tiny(name))
    assert worst_error(model, reference, random_ids(2, tokens)) < TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_both_config_forms_give_one_architecture(tiny, name):
    new_form = json.loads((tiny(name) / "new_form.json").read_text())
    assert "rope_theta" not in new_form
    assert parse_config(new_form) == parse_config(TINY_CONFIGS[name])


def test_gemma3_with_a_vision_tower_matches_transformers(tmp_path):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    fields = {"text_config": TINY_CONFIGS["gemma3"], "vision_config": vision | {"image_size": 16}}
    config = transformers.Gemma3Config(**json.loads(json.dumps(fields)), mm_tokens_per_image=1)
    randomise(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "mm_tokens_per_image": 1, **fields})
    )
    model, reference = flowjax.load_model(tmp_path), reference_model(tmp_path)
    assert worst_error(model, reference, random_ids(1, 24)) < TOLERANCE


def everywhere(**changes):
    return lambda arch: replace(arch, patterns=tuple(replace(p, **changes) for p in arch.patterns))


def in_rope(**changes):
    def change(arch):
        return everywhere(rope=replace(arch.patterns[0].rope, **changes))(arch)

    return change


def unscaled_rope(arch):
    rope = arch.patterns[0].rope
    pairs = len(rope.frequencies)
    return in_rope(frequencies=tuple(300.0 ** (-i / pairs) for i in range(pairs)))(arch)


def like_block(index, name):
    return lambda arch: everywhere(**{name: getattr(arch.patterns[index], name)})(arch)


def setting(**changes):
    return lambda arch: replace(arch, **changes)


QUIRKS = {
    "qkv bias": ("qwen2", setting(qkv_bias=False)),
    "output bias": ("llama", setting(output_bias=False)),
    "mlp bias": ("llama", setting(mlp_bias=False)),
    "untied head": ("llama", setting(tied_head=True)),
    "norm epsilon": ("llama", setting(norm_eps=1e-6)),
    "llama3 bands": ("llama3", unscaled_rope),
    "window": ("mistral", everywhere(window=None)),
    "window counts the token": ("mistral", everywhere(window=5)),
    "window on late blocks only": ("qwen2", like_block(1, "window")),
    "window is unused": ("qwen2_yarn", everywhere(window=4)),
    "yarn ramp": ("qwen2_yarn", unscaled_rope),
    "yarn gain": ("qwen2_yarn", in_rope(gain=1.0)),
    "qk norm": ("qwen3", setting(qk_norm=False)),
    "gain of one plus weight": ("gemma2", setting(norm="rms")),
    "post-norms": ("gemma2", setting(post_norms=False)),
    "embedding scale": ("gemma2", setting(embedding_scale=1.0)),
    "query scalar": ("gemma2", everywhere(scale=12**-0.5)),
    "attention soft-cap": ("gemma2", everywhere(soft_cap=None)),
    "logit soft-cap": ("gemma2", setting(logit_cap=None)),
    "alternating windows": ("gemma2", like_block(0, "window")),
    "tanh gelu": ("gemma2", setting(activation="gelu")),
    "global rope table": ("gemma3", like_block(0, "rope")),
    "gemma qk norm": ("gemma3", setting(qk_norm=False)),
    "longrope switch": ("phi3", in_rope(switch=None)),
    "longrope gain": ("phi3", in_rope(gain=1.0)),
    "partial rotation": (
        "phi3",
        in_rope(frequencies=(1.0,) * 4, long_frequencies=(0.4, 0.025, 0.0016, 1e-4)),
    ),
    "layer norm": ("gpt2", setting(norm="rms")),
    "learned positions": ("gpt2", setting(learned_positions=False)),
    "scale by depth": ("gpt2", like_block(0, "scale")),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_parity_fails_without_each_quirk(tiny, monkeypatch, quirk):
    name, switch_off = QUIRKS[quirk]
    wrong = switch_off(parse_config(TINY_CONFIGS[name]))
    monkeypatch.setattr(loading, "_checked_architecture", lambda _: wrong)
    ids = random_ids(2, 24)
    logits = reference_trace(reference_model(tiny(name)), ids)[-1]
    assert relative_error(flowjax.load_model(tiny(name))(ids), logits) > TOLERANCE


def test_gpt2_can_leave_its_scores_unscaled(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    (folder / "config.json").write_text(
        json.dumps(TINY_CONFIGS["gpt2"] | {"scale_attn_weights": False})
    )
    assert (
        worst_error(flowjax.load_model(folder), reference_model(folder), random_ids(2, 24))
        < TOLERANCE
    )
