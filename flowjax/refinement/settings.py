"""The choices that define a repair. See docs/repair.md."""

from dataclasses import dataclass
from typing import Literal, get_args

from flowjax.errors import ConfigError, require_positive

Strategy = Literal["verified", "paper", "regenerate", "random_block", "none"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)


@dataclass(frozen=True)
class ClampSettings:
    rank: int = 16
    competitors: int = 32
    reference_positions: int = 64
    band: float = 1.05  # times the reference step

    def __post_init__(self) -> None:
        require_positive(self, "rank competitors reference_positions band")


@dataclass(frozen=True)
class RepairSettings:
    strategy: Strategy = "verified"
    start_rivals: int = 3
    culprit_rivals: int = 1
    sites: int = 1
    rounds: int = 1
    token_budget: int | None = None
    clamp: ClampSettings = ClampSettings()

    def __post_init__(self) -> None:
        require_positive(self, "sites rounds")
        if self.strategy not in STRATEGIES:
            raise ConfigError(f"strategy must be one of {STRATEGIES}, not {self.strategy!r}.")
        if min(self.start_rivals, self.culprit_rivals, self.token_budget or 0) < 0:
            raise ConfigError("start_rivals, culprit_rivals and token_budget must be 0 or more.")
