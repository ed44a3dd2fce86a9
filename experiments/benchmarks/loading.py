"""Peak memory while a model loads, beyond the imports, as a multiple of its weights. Linux only.

python -m experiments.benchmarks.loading MODEL DTYPE
"""

import argparse
import re
from pathlib import Path

import jax

from flowjax import load_model


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dtype")
    args = parser.parse_args()

    before = resident_bytes("VmRSS")
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(load_model(args.model, args.dtype)))
    peak = resident_bytes("VmHWM") - before
    print(f"{args.model} {args.dtype}: weights {weights / 1e6:.0f} MB, peak {peak / weights:.2f}x")


if __name__ == "__main__":
    main()
