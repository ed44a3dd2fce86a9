"""Published models beyond the paper's five, as config fields."""

from experiments.benchmarks.shapes import longrope, shape

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
TIED = {"tie_word_embeddings": True}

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
