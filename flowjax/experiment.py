"""The description of a whole experiment, as `flowjax run` reads it. See docs/experiments.md."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from flowjax.config import Config, load_config, load_settings
from flowjax.errors import ConfigError, require_positive
from flowjax.labelling.gold import Match
from flowjax.refinement.settings import Strategy


@dataclass(frozen=True)
class Experiment:
    model: str = ""
    data: str = ""
    out: str = ""
    rows: int | None = None  # the first so many
    labels: Literal["gold", "judge", "supplied"] = "gold"  # supplied labels come with answers
    match: Match = "lenient"
    max_new_tokens: int = 128
    config: str | None = None  # a file of detector settings, relative to the experiment's own
    strategies: tuple[Strategy, ...] = ("regenerate", "random_block", "paper", "verified")

    def __post_init__(self) -> None:
        require_positive(self, "max_new_tokens" + " rows" * (self.rows is not None))

    def detector_config(self) -> Config:
        return load_config(self.config)


def load_experiment(path: str | os.PathLike[str], **changes: object) -> Experiment:
    """`changes` that are not None take the place of the file's values."""
    found = load_settings(path, Experiment())
    if found.config:
        found = replace(found, config=str(Path(path).parent / found.config))
    found = replace(found, **{k: v for k, v in changes.items() if v is not None})  # type: ignore[arg-type]
    if missing := [name for name in ("model", "data", "out") if not getattr(found, name)]:
        raise ConfigError(f"{path} needs a value for {', '.join(missing)}.")
    return found
