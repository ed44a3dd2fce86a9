"""A training epoch of each validator, beside the paper's on `torch.nn.GRU`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import torch
from torch import nn

import flowjax
from experiments.benchmarks.bench import PAPER, Bench, untrained_validator
from experiments.benchmarks.timing import best_times, warm_up
from flowjax.data.batching import chunks
from flowjax.evidence.channels import channel_shapes
from flowjax.validator.targets import Batcher, Sample
from flowjax.validator.training import new_learner, train_epoch


def epochs(bench: Bench) -> None:
    """On random evidence, for answers of 4 to 32 tokens."""
    random, shapes = np.random.default_rng(bench.seed), channel_shapes(bench.model.arch)
    samples = [
        Sample({n: random.random((size, *s), np.float32) for n, s in shapes.items()}, index % 2)
        for index, size in enumerate(random.integers(5, 34, round(512 * bench.scale)))
    ]
    default = flowjax.Config()
    default = replace(
        default, training=replace(default.training, batch_rows=PAPER.training.batch_rows)
    )
    ours = {
        "the paper's validator": flowjax_epoch(bench, PAPER, samples),
        "the default": flowjax_epoch(bench, default, samples),
    }
    compiling = {name: warm_up(epoch) for name, epoch in ours.items()}
    seconds = best_times(ours | {"peer": TorchValidator().trainer(samples)}, bench.rounds)
    for name in ours:
        print(
            f"{name}: {len(samples) / seconds[name]:.0f} rows/s, "
            f"{seconds['peer'] / seconds[name]:.2f}x the peer; compiled in {compiling[name]:.0f} s"
        )


def flowjax_epoch(bench: Bench, config: flowjax.Config, samples: Sequence[Sample]) -> Callable:
    validator = untrained_validator(bench.model.arch, config)
    batcher = Batcher(samples, validator.channels, config.validator, config.training)
    learner = new_learner(validator, config.training, bench.model.mesh)
    epoch = partial(train_epoch, learner, samples, batcher, config.training, bench.model.mesh, 0)
    return lambda: jax.block_until_ready(epoch())


class TorchValidator(nn.Module):
    """Padded on the right, where a GRU needs no packing, which is its faster path on a CPU."""

    def __init__(self) -> None:
        super().__init__()
        sizes = PAPER.validator
        self.embed = nn.Sequential(
            nn.LayerNorm(10),
            nn.Linear(10, sizes.mlp_width),
            nn.GELU(),
            nn.Dropout(sizes.dropout),
            nn.Linear(sizes.mlp_width, sizes.embedding_width),
            nn.LayerNorm(sizes.embedding_width),
        )
        self.gru = nn.GRU(sizes.embedding_width, sizes.gru_width, batch_first=True)
        self.head = nn.Linear(sizes.gru_width, 1)

    def trainer(self, samples: Sequence[Sample]) -> Callable[[], None]:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        optimiser = torch.optim.AdamW(self.to(device).parameters(), PAPER.training.learning_rate)
        events = [
            torch.tensor(s.evidence["signatures"]).transpose(0, 1).flatten(0, 1) for s in samples
        ]

        def epoch() -> None:
            for step in chunks(range(len(samples)), PAPER.training.batch_rows):
                padded = nn.utils.rnn.pad_sequence([events[at] for at in step], True).to(device)
                logits = self.head(self.gru(self.embed(padded))[0])[..., 0]
                answers = logits.masked_fill(~padded.any(-1), -1e30).amax(1)
                labels = torch.tensor([float(samples[at].label) for at in step], device=device)
                optimiser.zero_grad()
                nn.functional.binary_cross_entropy_with_logits(answers, labels).backward()
                nn.utils.clip_grad_norm_(self.parameters(), PAPER.training.clip_norm)
                optimiser.step()
            self.head.bias.item()

        return epoch
