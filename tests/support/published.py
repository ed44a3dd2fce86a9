"""The shapes and features of published models, as config fields."""


def shape(model_type, vocab, dim, mlp, blocks, heads, kv_heads, positions, **features):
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


def longrope(pairs):
    """Stand-in factors: only their number matters to shapes."""
    scaling = {"type": "longrope", "short_factor": [1.5] * pairs, "long_factor": [9.0] * pairs}
    return {
        "rope_scaling": scaling,
        "original_max_position_embeddings": 4096,
        "sliding_window": 262_144,
    }


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
TIED = {"tie_word_embeddings": True}

PAPER_MODELS = {
    "Qwen2.5-7B": shape("qwen2", 152_064, 3584, 18_944, 28, 28, 4, 32_768, sliding_window=131_072),
    "Gemma-2-9B": shape("gemma2", 256_000, 3584, 14_336, 42, 16, 8, 8192, head_dim=256),
    "Phi-3.5-mini": shape("phi3", 32_064, 3072, 8192, 32, 32, 32, 131_072, **longrope(48)),
    "Llama-3-8B": shape("llama", 128_256, 4096, 14_336, 32, 32, 8, 8192, rope_theta=5e5),
    "Mistral-7B": shape("mistral", 32_000, 4096, 14_336, 32, 32, 8, 32_768, sliding_window=None),
}
OTHER_MODELS = {
    "Llama-3.2-1B": shape(
        "llama", 128_256, 2048, 8192, 16, 32, 8, 131_072, rope_scaling=LLAMA3_ROPE, **TIED
    ),
    "Phi-4-mini": shape(
        "phi3",
        200_064,
        3072,
        8192,
        32,
        24,
        8,
        131_072,
        partial_rotary_factor=0.75,
        **longrope(48),
        **TIED,
    ),
    "Qwen3-0.6B": shape("qwen3", 151_936, 1024, 3072, 28, 16, 8, 40_960, **TIED),
    "Gemma-3-1B": shape("gemma3_text", 262_144, 1152, 6912, 26, 4, 1, 32_768, sliding_window=512),
    "Gemma-3-4B": {
        "model_type": "gemma3",
        "text_config": {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34},
    },
    "GPT-2": {"model_type": "gpt2"},
}
