"""Everything that sets one decoder apart from another, as plain hashable values."""

from dataclasses import dataclass
from typing import Literal

from flowjax.models.rope import Rope


@dataclass(frozen=True)
class AttentionPattern:
    """What may differ between one block's attention and the next."""

    scale: float
    rope: Rope | None = None
    window: int | None = None  # the token itself and window - 1 earlier ones
    soft_cap: float | None = None


@dataclass(frozen=True)
class Architecture:
    """The shapes and features of a decoder."""

    family: str
    vocab: int
    dim: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_dim: int
    max_positions: int
    patterns: tuple[AttentionPattern, ...]  # one for each block
    norm_eps: float
    tied_head: bool
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"]
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    gated_mlp: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    post_norms: bool = False
    learned_positions: bool = False
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def blocks(self) -> int:
        return len(self.patterns)

    @property
    def rope_switch(self) -> int | None:
        """The length past which LongRoPE changes every state of a row, if the model has one."""
        rope = self.patterns[0].rope
        return rope.switch if rope else None
