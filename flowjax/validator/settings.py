"""The choices that define a validator and its training. See docs/configuration.md."""

from dataclasses import dataclass
from typing import Literal

from flowjax.errors import ConfigError, require_positive
from flowjax.evidence.names import CHANNELS, Channel


@dataclass(frozen=True)
class ValidatorSettings:
    network: Literal["causal", "flat"] = "causal"
    channels: tuple[Channel, ...] = CHANNELS
    embedding_width: int = 32
    gru_width: int = 32
    dropout: float = 0.3
    mlp_width: int = 256
    pooling: Literal["max", "logsumexp"] = "max"

    def __post_init__(self) -> None:
        require_positive(self, "mlp_width embedding_width gru_width")
        _require_share(self, "dropout")
        if not self.channels:
            raise ConfigError("channels must name at least one channel.")

    @property
    def causal(self) -> bool:
        return self.network == "causal"

    @property
    def reads(self) -> tuple[Channel, ...]:
        """The flat network is the paper's, and reads nothing but the signatures."""
        return self.channels if self.causal else ("signatures",)


@dataclass(frozen=True)
class TrainingSettings:
    learning_rate: float = 3e-3
    weight_decay: float = 1e-2
    clip_norm: float = 1.0
    batch_rows: int = 32
    epochs: int = 100
    patience: int | None = 3
    averaging: float = 0.997
    use_spans: bool = True
    test_share: float = 0.2
    validation_share: float = 0.2
    false_alarm_rate: float | None = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive(self, "learning_rate clip_norm batch_rows epochs validation_share")
        _require_share(self, "averaging test_share validation_share false_alarm_rate")
        if self.weight_decay < 0:
            raise ConfigError(f"weight_decay must not be negative, but is {self.weight_decay}.")


def _require_share(settings: object, names: str) -> None:
    for name in names.split():
        if not 0 <= (getattr(settings, name) or 0) < 1:
            raise ConfigError(f"{name} must be in [0, 1), not {getattr(settings, name)}.")
