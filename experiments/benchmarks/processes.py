"""The time and peak memory of a whole process. It needs GNU time."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Process(NamedTuple):
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.gigabytes:.2f} GB"


def run_module(scratch: Path, module: str, *words: Any) -> Process:
    # Through `time`, since a direct child would count this process's memory as its own.
    usage, cache = scratch / "usage", {"JAX_COMPILATION_CACHE_DIR": str(scratch / "compiled")}
    command = ["time", "--format=%e %M", f"--output={usage}", sys.executable, "-m", module, *words]
    subprocess.run(list(map(str, command)), env=os.environ | cache, check=True, capture_output=True)
    seconds, kilobytes = map(float, usage.read_text().split())
    return Process(seconds, kilobytes * 1024 / 1e9)
