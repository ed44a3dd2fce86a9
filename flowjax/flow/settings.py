"""The choices that define the flow signatures."""

from dataclasses import dataclass
from typing import Literal

from flowjax.errors import ConfigError, require_positive


@dataclass(frozen=True)
class FlowSettings:
    """See docs/configuration.md for each field."""

    scope: Literal["calibrated", "answer"] = "calibrated"
    states: Literal["normalised", "raw"] = "normalised"
    centre: Literal["stored", "median", "mean", "geometric_median"] = "stored"
    anchor: Literal["last", "first"] = "last"
    window_length: int = 8
    window_stride: int = 4
    competitors: int = 8
    rank: int = 8
    max_directions: int = 20_000
    quadrature_nodes: int = 3
    calibration_positions: int = 512
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive(
            self,
            "window_length window_stride competitors rank max_directions calibration_positions",
        )
        if self.window_stride > self.window_length:
            raise ConfigError("window_stride must not exceed window_length.")
        if self.quadrature_nodes < 3 or self.quadrature_nodes % 2 == 0:
            raise ConfigError("quadrature_nodes must be odd and at least 3, for Simpson's rule.")
        if self.scope == "answer" and self.centre == "stored":
            raise ConfigError(
                "Per-answer frames have no stored centre; set centre to median, mean or "
                "geometric_median."
            )

    @property
    def positionwise(self) -> bool:
        """Whether a position's signatures are free of the answer's other positions."""
        return self.centre == "stored"
