"""Tiny random checkpoints in which every quirk matters, and `transformers`' trace of a model."""

import json

import numpy as np
import torch
import transformers

VOCAB = 320
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.05,
    "rope_theta": 300.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
LLAMA = SHAPE | {"model_type": "llama", "head_dim": 12}
QWEN = SHAPE | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
GEMMA = SHAPE | {"head_dim": 12, "query_pre_attn_scalar": 5, "sliding_window": 4}
ORIGINAL = {"original_max_position_embeddings": 16}

# In the old config form, which every real checkpoint uses.
TINY_CONFIGS = {
    "llama": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "llama3": LLAMA
    | {
        "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 0.5,
            "high_freq_factor": 2.0,
            **ORIGINAL,
        },
    },
    "llama_dynamic": LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "mistral": SHAPE | {"model_type": "mistral", "head_dim": 12, "sliding_window": 4},
    "qwen2": QWEN | {"model_type": "qwen2"},
    "qwen2_yarn": QWEN
    | {
        "model_type": "qwen2",
        "use_sliding_window": False,
        "rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL},
    },
    "qwen3": QWEN | {"model_type": "qwen3", "head_dim": 12, "attention_bias": True},
    "gemma2": GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "rope_local_base_freq": 40.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": SHAPE
    | ORIGINAL
    | {
        "model_type": "phi3",
        "sliding_window": 6,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.2, 1.9, 2.8],
            "long_factor": [2.5, 6.0, 14.0],
        },
    },
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": VOCAB,
        "n_embd": 32,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 512,
        "layer_norm_epsilon": 0.05,
        "scale_attn_by_inverse_layer_idx": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "text": LLAMA | {"num_hidden_layers": 3, "max_position_embeddings": 512},
}
FAMILIES = [name for name in TINY_CONFIGS if name != "text"]


def randomise(model, seed=0):
    """Default weights have unit gains, no biases and flat attention, and would hide most faults."""
    random = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=random)
        parameter.data = 0.25 * noise + (parameter.ndim == 1 and name.endswith("weight")) * 0.8
    return model.eval()


def save_tiny_model(name, folder, seed=0, **save_options):
    fields = TINY_CONFIGS[name]
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(fields)))
    model = randomise(transformers.AutoModelForCausalLM.from_config(config), seed)
    model.save_pretrained(folder, **save_options)
    (folder / "config.json").rename(folder / "new_form.json")
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def reference_model(name_or_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name_or_folder, dtype=torch.float32, attn_implementation="eager"
    )


def reference_trace(model, ids):
    """States, both injections and logits, from hooks on what is really added."""
    if model.config.model_type == "gpt2":
        blocks, adders = model.transformer.h, ("attn", "mlp")
    elif model.config.model_type.startswith("gemma"):
        text = getattr(model.model, "language_model", model.model)
        blocks, adders = text.layers, ("post_attention_layernorm", "post_feedforward_layernorm")
    else:
        blocks, adders = model.model.layers, ("self_attn", "mlp")
    states, attention, mlp = [], [], []

    def keep(kept):
        return lambda _, __, out: kept.append((out[0] if isinstance(out, tuple) else out).numpy())

    hooks = [blocks[0].register_forward_pre_hook(lambda _, args: states.append(args[0].numpy()))]
    for block in blocks:
        modules = (block, *(getattr(block, name) for name in adders))
        for module, kept in zip(modules, (states, attention, mlp), strict=True):
            hooks.append(module.register_forward_hook(keep(kept)))
    with torch.no_grad():
        logits = model(input_ids=torch.tensor(np.asarray(ids))).logits.numpy()
    for hook in hooks:
        hook.remove()
    return *(np.stack(kept, axis=1) for kept in (states, attention, mlp)), logits


def relative_error(ours, theirs):
    return np.linalg.norm(np.asarray(ours, np.float64) - theirs) / np.linalg.norm(theirs)


def random_ids(rows, tokens, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB, (rows, tokens))
