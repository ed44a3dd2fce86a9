"""The names of the channels. See docs/method.md for what each holds."""

from typing import Literal, get_args

from flowjax.flow.settings import FlowSettings

Channel = Literal["signatures", "coordinates", "attention", "states", "confidence", "copying"]
CHANNELS: tuple[Channel, ...] = get_args(Channel)
# These have an entry for every block.
BLOCK_CHANNELS: tuple[Channel, ...] = ("signatures", "coordinates", "attention")


def available_channels(settings: FlowSettings) -> tuple[Channel, ...]:
    """Coordinates in an answer's own frames mean nothing outside that answer."""
    shared = settings.scope == "calibrated"
    return tuple(name for name in CHANNELS if shared or name != "coordinates")
