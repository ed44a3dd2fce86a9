"""The names of the channels. See docs/method.md for what each holds."""

from typing import Literal, get_args

Channel = Literal["signatures", "attention", "states", "confidence", "copying"]
CHANNELS: tuple[Channel, ...] = get_args(Channel)
# These have an entry for every block.
BLOCK_CHANNELS: tuple[Channel, ...] = ("signatures", "attention")
