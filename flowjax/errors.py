"""The errors that the command line prints without a traceback."""


class FlowjaxError(ValueError):
    """Bad usage or bad input; the message names the cause. The command line exits with 2."""


class DataError(FlowjaxError):
    """A file or a set of rows cannot be used."""


class ConfigError(FlowjaxError):
    """A setting is unknown or out of range."""


class ModelError(FlowjaxError):
    """A model cannot be found, read or run faithfully."""


class DetectorError(FlowjaxError):
    """A detector or signature store is damaged, or belongs to another model."""


class JudgeError(RuntimeError):
    """The judge's endpoint cannot be used. The command line exits with 1."""


def require_positive(settings: object, names: str) -> None:
    """Refuse settings in which any of the space-separated fields is not above zero."""
    for name in names.split():
        if not getattr(settings, name) > 0:
            raise ConfigError(f"{name} must be above 0, not {getattr(settings, name)}.")
