"""A run's settings, from YAML or a mapping. Unknown keys and wrong types are errors."""

import difflib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import yaml

from flowjax.data.prompts import PromptStyle
from flowjax.errors import ConfigError
from flowjax.flow.settings import FlowSettings
from flowjax.validator.settings import TrainingSettings, ValidatorSettings

Settings = TypeVar("Settings")

_WANTED = {bool: "true or false", int: "a whole number, 0 or more", float: "a number", str: "text"}


@dataclass(frozen=True)
class Config:
    """See docs/configuration.md for each field."""

    prompt: PromptStyle = "auto"
    flow: FlowSettings = FlowSettings()
    validator: ValidatorSettings = ValidatorSettings()
    training: TrainingSettings = TrainingSettings()


ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str] | None


def load_config(source: ConfigLike = None, base: Config = Config()) -> Config:
    """Settings from a YAML file or a mapping. Those that it leaves out are taken from `base`."""
    if isinstance(source, Config):
        return source
    if source is None or isinstance(source, Mapping):
        return with_fields(base, source)
    return load_settings(source, base)


def load_settings(source: str | os.PathLike[str], base: Settings) -> Settings:
    try:
        return with_fields(base, yaml.safe_load(Path(source).read_bytes()))
    except OSError as error:
        raise ConfigError(f"Cannot read {source}: {error.strerror}.") from error
    except (yaml.YAMLError, ConfigError) as error:
        raise ConfigError(f"{source}: {error}") from error


def with_fields(base: Settings, fields: Any, section: str = "") -> Settings:
    """A copy of the settings `base` with these fields checked and changed."""
    if not isinstance(fields, Mapping | None):
        raise ConfigError(f"{section.rstrip('.') or 'A config'} must be a mapping, not {fields!r}.")
    types, values = get_type_hints(type(base)), dict(vars(base))
    for name, value in (fields or {}).items():
        if name not in types:
            close = difflib.get_close_matches(str(name).lower(), types, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(types)}."
            raise ConfigError(f"Unknown key {section}{name}. {hint}")
        if is_dataclass(types[name]):
            values[name] = with_fields(values[name], value, f"{section}{name}.")
        else:
            values[name] = _checked(value, types[name], f"{section}{name}")
    return type(base)(**values)


def _checked(value: Any, kind: Any, name: str) -> Any:
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ConfigError(f"{name} must be one of {', '.join(get_args(kind))}, not {value!r}.")
        return value
    if get_origin(kind) is tuple:
        if not isinstance(value, list | tuple):
            raise ConfigError(f"{name} must be a list, not {value!r}.")
        return tuple(_checked(part, get_args(kind)[0], name) for part in value)
    allowed = get_args(kind) or (kind,)
    if float in allowed and type(value) in (int, float, str):
        try:  # YAML reads 3e-5 as text
            if math.isfinite(float(value)):
                return float(value)
        except ValueError:
            pass
    elif type(value) in allowed and not (type(value) is int and not 0 <= value < 2**31):
        return value
    raise ConfigError(f"{name} must be {_WANTED[allowed[0]]}, not {value!r}.")
