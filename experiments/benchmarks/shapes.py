"""The shapes and features of published models, as config fields."""

from typing import Any

Fields = dict[str, Any]


def shape(
    model_type: str,
    vocab: int,
    dim: int,
    mlp: int,
    blocks: int,
    heads: int,
    kv_heads: int,
    positions: int,
    **features: Any,
) -> Fields:
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": dim,
        "intermediate_size": mlp,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
        **features,
    }


def longrope(pairs: int) -> Fields:
    """Stand-in factors: only their number matters to shapes."""
    scaling = {"type": "longrope", "short_factor": [1.5] * pairs, "long_factor": [9.0] * pairs}
    return {
        "rope_scaling": scaling,
        "original_max_position_embeddings": 4096,
        "sliding_window": 262_144,
    }


PAPER_MODELS = {
    "Qwen2.5-7B": shape("qwen2", 152_064, 3584, 18_944, 28, 28, 4, 32_768, sliding_window=131_072),
    "Gemma-2-9B": shape("gemma2", 256_000, 3584, 14_336, 42, 16, 8, 8192, head_dim=256),
    "Phi-3.5-mini": shape("phi3", 32_064, 3072, 8192, 32, 32, 32, 131_072, **longrope(48)),
    "Llama-3-8B": shape("llama", 128_256, 4096, 14_336, 32, 32, 8, 8192, rope_theta=5e5),
    "Mistral-7B": shape("mistral", 32_000, 4096, 14_336, 32, 32, 8, 32_768, sliding_window=None),
}
