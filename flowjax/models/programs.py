"""Keeps a long-lived process within Linux's limit on memory mappings.

A program compiled for a CPU holds about a thousand of them, and XLA aborts when none is left.
"""

from pathlib import Path

import jax

MAPPINGS, LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def make_room_for_programs() -> None:
    """Drops JAX's compiled programs once half of the mappings are taken."""
    if LIMIT.is_file() and 2 * MAPPINGS.read_bytes().count(b"\n") > int(LIMIT.read_text()):
        jax.clear_caches()
