"""Times rivals in turn, so that a noisy machine slows them alike."""

import platform
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, TypeVar

import jax
from jax import monitoring

from flowjax.flow.numerics import contract

Choice = TypeVar("Choice")


def timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_times(rivals: Mapping[Choice, Callable[[], Any]], rounds: int) -> dict[Choice, float]:
    times = [{name: timed(work) for name, work in rivals.items()} for _ in range(rounds)]
    return {name: min(turn[name] for turn in times) for name in rivals}


@contextmanager
def compile_seconds() -> Iterator[list[float]]:
    """The time that JAX spends tracing, lowering and compiling."""
    spent: list[float] = []

    def listen(event: str, seconds: float, **_: Any) -> None:
        # Traces nest, so only their lowering and compilation are summed.
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            spent.append(seconds)

    monitoring.register_event_duration_secs_listener(listen)
    try:
        yield spent
    finally:
        monitoring.unregister_event_duration_listener(listen)


def warm_up(work: Callable[[], Any]) -> float:
    """Runs `work` once, and gives the seconds of compilation."""
    with compile_seconds() as spent:
        work()
    return sum(spent)


def matmul_peak(dtype: Any) -> float:
    """FLOP/s of one device on a large product."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    product = jax.jit(lambda a, b: contract("ri,oi->ro", a, b))

    def four() -> None:
        jax.block_until_ready([product(matrix, matrix) for _ in range(4)])

    return 4 * 2 * size**3 / best_times({0: four}, 6)[0]


def machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "transformers"))
    return (
        f"{platform.machine()}, {jax.device_count()} × {jax.devices()[0].device_kind}; {libraries}"
    )
