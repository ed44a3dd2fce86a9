"""The model families: each is a reading of its config, and the names of its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from flowjax.errors import ModelError
from flowjax.models.architecture import Architecture, AttentionPattern
from flowjax.models.rope import parse_rope

# A `transformers` config object, which supplies defaults and unites the two config forms.
Config = Any

_ACTIVATIONS: dict[str, Any] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

_LLAMA_MODULES = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "head": "lm_head",
    "block": "layers",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_GEMMA_MODULES = _LLAMA_MODULES | {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
_PHI_MODULES = (
    _LLAMA_MODULES
    | dict.fromkeys(["query", "key", "value"], "self_attn.qkv_proj")
    | dict.fromkeys(["gate", "up"], "mlp.gate_up_proj")
)
_GPT2_MODULES = {
    "embedding": "wte",
    "positions": "wpe",
    "final_norm": "ln_f",
    "head": "lm_head",
    "block": "h",
    "attention_norm": "ln_1",
    **dict.fromkeys(["query", "key", "value"], "attn.c_attn"),
    "output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


@dataclass(frozen=True)
class Family:
    """How to read one `model_type`."""

    describe: Callable[[Config], Architecture]
    # Role in the decoder -> module in the checkpoint. Roles that share a module are stacked in
    # it, in the order that the decoder asks for them.
    modules: Mapping[str, str]
    transposed: bool = False  # block matrices are stored [in, out]
    # Config fields that are refused unless they are unset or have this value.
    fixed: Mapping[str, Any] = field(default_factory=dict)


def _activation(name: str) -> Any:
    if name not in _ACTIVATIONS:
        raise ModelError(f"Activation {name!r} is not supported; use one of {list(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def _rotary(
    config: Config,
    *,
    activation: str | None = None,
    query_scalar: float | None = None,
    soft_cap: float | None = None,
    partial_rope: bool = False,
    **features: Any,
) -> Architecture:
    """The description that all families but GPT-2 share."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)

    def pattern(layer_type: str) -> AttentionPattern:
        if layer_type not in ("full_attention", "sliding_attention"):
            raise ModelError(f"Layer type {layer_type!r} is not supported.")
        rope = config.rope_parameters.get(layer_type, config.rope_parameters)
        if not partial_rope and rope.get("partial_rotary_factor") not in (None, 1):
            raise ModelError(f"partial_rotary_factor is not supported for {config.model_type}.")
        return AttentionPattern(
            scale=(query_scalar or head_dim) ** -0.5,
            rope=parse_rope(rope, head_dim, config.max_position_embeddings),
            window=window if layer_type == "sliding_attention" else None,
            soft_cap=soft_cap,
        )

    return Architecture(
        family=config.model_type,
        vocab=config.vocab_size,
        dim=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        mlp_dim=config.intermediate_size,
        max_positions=config.max_position_embeddings,
        patterns=tuple(
            map(pattern, layer_types or ["sliding_attention"] * config.num_hidden_layers)
        ),
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        activation=_activation(activation or config.hidden_act),
        **features,
    )


def _attention_biases(config: Config) -> dict[str, Any]:
    return dict.fromkeys(["qkv_bias", "output_bias"], config.attention_bias)


def _llama(config: Config) -> Architecture:
    return _rotary(config, mlp_bias=config.mlp_bias, **_attention_biases(config))


def _qwen2(config: Config) -> Architecture:
    return _rotary(config, qkv_bias=True)


def _qwen3(config: Config) -> Architecture:
    return _rotary(config, qk_norm=True, **_attention_biases(config))


def _phi3(config: Config) -> Architecture:
    return _rotary(config, partial_rope=True)


def _gemma2(config: Config) -> Architecture:
    return _rotary(
        config,
        activation=config.hidden_activation,
        query_scalar=config.query_pre_attn_scalar,
        soft_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
        norm="rms_plus_one",
        post_norms=True,
        embedding_scale=config.hidden_size**0.5,
        **_attention_biases(config),
    )


def _gemma3(config: Config) -> Architecture:
    return replace(_gemma2(config), qk_norm=True)


def _gpt2(config: Config) -> Architecture:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    return Architecture(
        family="gpt2",
        vocab=config.vocab_size,
        dim=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        mlp_dim=config.n_inner or 4 * config.n_embd,
        max_positions=config.n_positions,
        patterns=tuple(
            AttentionPattern(scale / (block + 1 if config.scale_attn_by_inverse_layer_idx else 1))
            for block in range(config.n_layer)
        ),
        norm_eps=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        activation=_activation(config.activation_function),
        norm="layer",
        gated_mlp=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        learned_positions=True,
    )


_CAUSAL = {"use_bidirectional_attention": False}

FAMILIES = {
    "llama": Family(_llama, _LLAMA_MODULES),
    "mistral": Family(_rotary, _LLAMA_MODULES),
    "qwen2": Family(_qwen2, _LLAMA_MODULES),
    "qwen3": Family(_qwen3, _LLAMA_MODULES),
    "phi3": Family(_phi3, _PHI_MODULES, fixed={"full_attn_mod": 1, "interpolate_factor": 1}),
    "gemma2": Family(_gemma2, _GEMMA_MODULES, fixed=_CAUSAL),
    # `transformers` ignores Gemma 3's soft-caps in some classes, so they have no one meaning.
    "gemma3_text": Family(
        _gemma3,
        _GEMMA_MODULES,
        fixed=_CAUSAL | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    ),
    "gpt2": Family(_gpt2, _GPT2_MODULES, transposed=True, fixed={"add_cross_attention": False}),
}
