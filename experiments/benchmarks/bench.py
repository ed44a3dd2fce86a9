"""What the parts of the benchmark share: rows, the peer, and detectors to time."""

import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

import flowjax
from experiments.benchmarks.timing import matmul_peak
from flowjax import bundled
from flowjax.data.rows import Row
from flowjax.evaluation.baselines import Probes
from flowjax.evidence.channels import channel_shapes
from flowjax.models.architecture import Architecture
from flowjax.recipe import Recipe
from flowjax.validator.calibration import Calibration, Curve

PAPER = flowjax.load_config(Path(__file__).parents[2] / "configs" / "paper.yaml")
SHORT, LONG_CONTEXTS, LONG_ANSWERS = "short answers", "long contexts", "long answers"
SHARED = "six answers to a context"


def untrained_validator(arch: Architecture, config: flowjax.Config) -> flowjax.Validator:
    shapes = channel_shapes(arch)
    read = {name: shapes[name] for name in config.validator.reads}
    return flowjax.Validator(arch.blocks, config.validator, read, rngs=nnx.Rngs(0))


@dataclass
class Bench:
    data: Path
    model: flowjax.LanguageModel
    scale: float
    rounds: int
    seed: int
    scratch: Path

    @cached_property
    def peer(self) -> Any:
        from experiments.benchmarks.peer import Peer  # torch is slow to import

        return Peer.load(self.model.name, self.model.dtype.name)

    @cached_property
    def peak(self) -> float:
        peak = matmul_peak(self.model.dtype)
        print(f"Measured matmul peak: {peak / 1e9:.0f} GFLOP/s")
        return peak

    @cached_property
    def detector(self) -> flowjax.Detector:
        if self.model.name == bundled.MODEL:
            return flowjax.Detector.load(model=self.model)
        return self.untrained(flowjax.Config())

    def untrained(self, config: flowjax.Config) -> flowjax.Detector:
        """It does a trained one's work, and flags every row, which is the slower case."""
        recipe = Recipe.calibrate(self.model, config, self.rows(SHORT, 8), progress=False)
        validator = untrained_validator(self.model.arch, config)
        parts = Calibration(Curve(threshold=0.0)), Probes({}), np.zeros(1, np.uint64), {}
        return flowjax.Detector(recipe, validator, *parts).use(self.model)

    def sample(self, rows: list[Any], count: int) -> list[Any]:
        return random.Random(self.seed).sample(rows, max(1, round(count * self.scale)))

    def rows(self, workload: str, count: int) -> list[Row]:
        """Except in SHARED, no two rows have one context."""
        if workload == LONG_ANSWERS:
            return self.sample(self.read("halueval/general_data.json"), count)
        if workload == SHORT:
            rows = self.read("halueval/qa_data.json")
            return self.sample([rows[at + at // 2 % 2] for at in range(0, len(rows), 2)], count)
        rows = self.read("ragtruth")
        sources = list({row["source_id"]: row for row in rows}.values())
        if workload == LONG_CONTEXTS:
            return self.sample(sources, count)
        chosen = {row["source_id"] for row in self.sample(sources, count // 6)}
        return [row for row in rows if row["source_id"] in chosen]

    def mixed_prompts(self, count: int) -> list[Row]:
        """In equal parts: questions with a context, closed-book questions, and open requests."""
        files = (
            "halueval/qa_questions.jsonl",
            "nq_open/NQ-open.dev.jsonl",
            "halueval/general_data.json",
        )
        samples = [self.sample(self.read(file), count) for file in files]
        return [samples[index % 3][index] for index in range(len(samples[0]))]

    def read(self, file: str) -> list[Row]:
        return list(flowjax.read_rows(self.data / file))
