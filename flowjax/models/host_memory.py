"""Hands freed memory back to the system."""

import ctypes
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """glibc keeps the holes that freed arrays leave, and arrays of a new size rarely fit them."""
    if _TRIM is not None:
        _TRIM(0)
