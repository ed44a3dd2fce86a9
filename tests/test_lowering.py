"""The compiled steps lower for accelerators, at the shapes of the paper's models. None is run."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import flowjax
from experiments.benchmarks.bench import untrained_validator
from experiments.benchmarks.shapes import PAPER_MODELS
from flowjax.decoding.scheduler import decode_step, prefill_step
from flowjax.decoding.state import empty_state
from flowjax.evidence.answers import answer_signatures
from flowjax.evidence.lanes import Lanes, lane_evidence
from flowjax.evidence.names import CHANNELS
from flowjax.models.configs import parse_config
from flowjax.models.decoder import Decoder
from flowjax.models.kernels import plan_target
from flowjax.models.sharding import weight_sharding
from flowjax.refinement.clamp import Clamping, calibrate_clamp
from flowjax.validator import training
from flowjax.validator.targets import Targets

PAPER = flowjax.load_config(Path(__file__).parents[1] / "configs" / "paper.yaml")
# cuDNN's call cannot be lowered on an abstract mesh, so one device stands in for all eight.
MESH = Mesh(np.full((2, 4), jax.devices()[0]), ("data", "model"))


def rows(*shape, dtype=jnp.int32):
    return Shape((2, *shape), dtype, sharding=NamedSharding(MESH, PartitionSpec("data")))


LANES = Lanes(
    rows(512),
    flowjax.Layout(rows(512), rows(512), rows()),
    rows(512),
    rows(512),
    rows(128),
    rows(128),
    rows(128, dtype=bool),
)


def abstract_model(name, platform):
    arch, dtype = parse_config(PAPER_MODELS[name]), jnp.dtype("bfloat16")
    target = plan_target(platform, arch, dtype, MESH)
    return Decoder(arch, lambda w: Shape(w.shape, dtype, sharding=weight_sharding(w, MESH)), target)


def lower(platform, function, *arguments):
    # cuDNN's call has no promise of stable serialisation, which running it does not need.
    allowed = [jax.export.DisabledSafetyCheck.custom_call("__cudnn$fmhaScaleBiasSoftmax")]
    exported = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=allowed)(
        *arguments
    )
    assert exported.platforms == (platform,)
    return exported


@pytest.fixture(autouse=True)
def cudnn_is_present(monkeypatch):
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91_000
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", PAPER_MODELS)
def test_audit_decode_and_training_steps_lower(name, platform):
    model, settings = abstract_model(name, platform), flowjax.FlowSettings()
    arch, windows = model.arch, flowjax.depth_windows(model.arch.blocks, settings)
    frames = flowjax.Frames(
        jnp.zeros((len(windows.starts), arch.dim, 8)), jnp.zeros((arch.blocks, 8))
    )
    audit = lower(
        platform, lambda *inputs: lane_evidence(*inputs, settings, CHANNELS), model, frames, LANES
    )
    assert (2, 128, arch.blocks, 10) in [
        out.shape for out in audit.out_avals
    ] and audit.nr_devices == 8
    fused = {"cuda": "cudnn$fmha", "tpu": "tpu_custom_call"}[platform]
    assert (fused in audit.mlir_module()) == (platform == "tpu" or "Gemma" not in name)

    def step(model, state):
        return decode_step(model, state, jnp.array([1, 2]), flowjax.Sampling(0.7, 20, 0.8, 1.05))

    state = jax.eval_shape(lambda model: empty_state(model, 16, 1024), model)
    assert lower(platform, step, model, state).out_avals[-1].shape == (
        16,
        arch.kv_heads,
        1024,
        arch.head_dim,
    )
    if name == "Qwen2.5-7B":
        lower_training(platform, arch, flowjax.Config())


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_prefill_and_the_papers_preset_lower(platform):
    model = abstract_model("Qwen2.5-7B", platform)
    assert len(lower(platform, prefill_step, model, LANES.ids, LANES.layout).out_avals) == 2 * 28

    def signatures(model, lanes):
        streams = lane_evidence(model, None, lanes, PAPER.flow, ("signatures",))[0]["signatures"]
        return answer_signatures(model, None, streams, lanes.valid, PAPER.flow)

    audit = lower(platform, signatures, model, LANES)
    assert audit.out_avals[0].shape == (2, 128, 28, 10)
    lower_training(platform, model.arch, PAPER)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_clamped_decode_lowers(platform):
    def repair(model, state, blocks):
        state = state._replace(notes=(calibrate_clamp(model, state, blocks),))
        return decode_step(model, state, jnp.array([1]), flowjax.Sampling(), 0, (Clamping(),)).rows

    model = abstract_model("Qwen2.5-7B", platform)
    state = jax.eval_shape(lambda model: empty_state(model, 2, 256), model)
    assert lower(platform, repair, model, state, rows(1)).out_avals[0].shape == (2, 256)


def lower_training(platform, arch, config):
    validator = untrained_validator(arch, config)
    leaves, structure = jax.tree.flatten(
        training.new_learner(validator, config.training, flowjax.make_mesh())
    )

    def step(leaves, *batch):
        learner = structure.unflatten(leaves)
        gradient = training.gradient_step(learner.validator, *batch, 0)
        return jax.tree.leaves(training.update_step(learner, gradient, config.training))

    evidence = {
        name: rows(128, *shape, dtype=jnp.float32) for name, shape in validator.shapes.items()
    }
    targets = Targets(*(rows(*shape, dtype=jnp.float32) for shape in [(), (), (), (128,), (128,)]))
    shapes = [Shape(leaf.shape, leaf.dtype) for leaf in leaves]
    assert lower(platform, step, shapes, evidence, LANES.valid, targets).nr_devices == 8
