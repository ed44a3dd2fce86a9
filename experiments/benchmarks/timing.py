"""Times rivals in turn, so that a noisy machine slows them alike."""

import platform
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import TypeVar

import jax

Result = TypeVar("Result")
Choice = TypeVar("Choice")


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def best_rates(rivals: Mapping[Choice, Callable[[], float]], rounds: int) -> dict[Choice, float]:
    """Each rival returns how much work it did; its rate is that of its best round."""
    rates = dict.fromkeys(rivals, 0.0)
    for _ in range(rounds):
        for name, work in rivals.items():
            seconds, done = timed(work)
            rates[name] = max(rates[name], done / seconds)
    return rates


def print_rates(rates: Mapping[str, float], unit: str) -> None:
    """flowjax's rate comes first."""
    ours = next(iter(rates.values()))
    for name, rate in rates.items():
        print(f"  {name:34}{rate:9.3f} {unit}/s   flowjax is {ours / rate:.2f}x", flush=True)


def machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "transformers"))
    return f"{platform.machine()}, {jax.devices()[0].device_kind}; {libraries}"
