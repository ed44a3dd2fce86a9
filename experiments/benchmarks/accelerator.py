"""The audit step at the shapes of 7-9B models, on random weights and rows. It needs no network.

python -m experiments.benchmarks.accelerator [--tiny]

Results are first checked against the CPU's, on a small shape. `transformers` runs beside it, except
on a TPU. On a GPU, set XLA_PYTHON_CLIENT_PREALLOCATE=false, so that the two can share the memory.
"""

import argparse
import zlib
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import flowjax
from experiments.benchmarks.audit import fastest_batch_sizes, work_done
from experiments.benchmarks.bench import untrained_validator
from experiments.benchmarks.shapes import PAPER_MODELS
from experiments.benchmarks.timing import best_times, machine, matmul_peak, warm_up
from flowjax.data.prompts import Role
from flowjax.evidence.names import CHANNELS
from flowjax.extraction import Encoded, Extractor
from flowjax.models.configs import parse_config
from flowjax.models.decoder import Decoder
from flowjax.models.kernels import local_target, plan_target
from flowjax.models.layers import Weight
from flowjax.validator.scoring import score_answers

MODELS = ("Llama-3-8B", "Qwen2.5-7B", "Gemma-2-9B")
SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
ROW_TOKENS, ANSWER_TOKENS = 512, 64
# The relative error allowed in any channel, against float32 on the CPU.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}


def random_extractor(fields: dict[str, Any], dtype: str, device: jax.Device) -> Extractor:
    """The same weights on any device."""
    arch, mesh = parse_config(fields), Mesh(np.array([[device]]), ("data", "model"))

    def fill(weight: Weight) -> jax.Array:
        key = jax.random.key(zlib.crc32(repr(weight).encode()) >> 1)
        is_gain = len(weight.shape) == 1 and weight.kind == "weight" and arch.norm != "rms_plus_one"
        with jax.default_device(device):
            values = is_gain + jax.random.normal(key, weight.shape) * weight.shape[-1] ** -0.5
            return jax.device_put(values.astype(dtype), jax.NamedSharding(mesh, jax.P()))

    choose = partial(plan_target, "cpu") if device.platform == "cpu" else local_target
    decoder, settings = (
        Decoder(arch, fill, choose(arch, jnp.dtype(dtype), mesh)),
        flowjax.FlowSettings(),
    )
    windows = len(flowjax.depth_windows(arch.blocks, settings).starts)
    bases = np.linalg.qr(np.random.default_rng(0).normal(size=(windows, arch.dim, settings.rank)))[
        0
    ]
    frames = flowjax.Frames(np.float32(bases), np.zeros((arch.blocks, settings.rank), np.float32))
    model = SimpleNamespace(decoder=decoder, arch=arch, mesh=mesh, batch_size=None)
    return Extractor(model, "plain", settings, frames)


def random_rows(count: int, vocab: int) -> list[Encoded]:
    prompt = ROW_TOKENS - ANSWER_TOKENS
    roles = np.where(np.arange(ROW_TOKENS) < prompt, Role.CONTEXT, Role.ANSWER)
    rows = np.random.default_rng(0).integers(vocab, size=(count, ROW_TOKENS), dtype=np.int32)
    return [
        Encoded(row, roles, np.arange(prompt - 1, ROW_TOKENS), np.zeros((0, 2))) for row in rows
    ]


def evidence(extractor: Extractor, items: list[Encoded]) -> list[Any]:
    found = {
        placement.sequence: own
        for done in extractor.passes(items, CHANNELS)
        for placement, own in zip(done.batch.placements, done.evidence, strict=True)
    }
    return [found[index] for index in range(len(items))]


def check_parity(name: str) -> None:
    fields, items = PAPER_MODELS[name] | SMALL, random_rows(2, SMALL["vocab_size"])
    expected = evidence(random_extractor(fields, "float32", jax.devices("cpu")[0]), items)[1]
    for dtype, tolerance in TOLERANCES.items():
        found = evidence(random_extractor(fields, dtype, jax.devices()[0]), items)[1]
        error = max(
            np.linalg.norm(found[channel] - values) / (np.linalg.norm(values) or 1)
            for channel, values in expected.items()
        )
        print(f"{name}, small, in {dtype}: differs from the CPU by {error:.1e}", flush=True)
        if not error <= tolerance:
            raise SystemExit(f"That is more than the {tolerance} allowed.")


def measure(name: str, fields: dict[str, Any], rows: int, peak: float) -> None:
    extractor = random_extractor(fields, "bfloat16", jax.devices()[0])
    model, items = extractor.model, random_rows(rows, fields["vocab_size"])
    validator = untrained_validator(model.arch, flowjax.Config())
    rivals = {"audit": lambda: score_answers(validator, evidence(extractor, items), model.mesh)}
    compiling = warm_up(rivals["audit"])
    if jax.default_backend() != "tpu":
        from experiments.benchmarks.peer import Peer

        peer, ids = Peer.random(fields, "bfloat16"), [item.tokens.tolist() for item in items]
        rivals["peer"] = partial(peer.forward, ids, fastest_batch_sizes(peer, ids)[0])
    seconds = best_times(rivals, 3)
    print(
        f"{name}: {rows * ROW_TOKENS / seconds['audit']:.0f} tokens/s, "
        f"{work_done(extractor, items)[0] / seconds['audit'] / peak:.0%} of peak; "
        f"compiled in {compiling:.0f} s"
        + (f"; {seconds['peer'] / seconds['audit']:.2f}x the peer" if "peer" in seconds else ""),
        flush=True,
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=PAPER_MODELS, default=MODELS)
    parser.add_argument("--tiny", action="store_true", help="small shapes, for a CPU")
    args = parser.parse_args(argv)

    peak = matmul_peak(jnp.bfloat16)
    print(f"{machine()}; one device's measured bfloat16 matmul peak is {peak / 1e12:.2f} TFLOP/s")
    for name in args.models:
        check_parity(name)
    for name in args.models:
        fields = PAPER_MODELS[name] | (SMALL if args.tiny else {})
        measure(name, fields, 2 if args.tiny else 128, peak)


if __name__ == "__main__":
    main()
