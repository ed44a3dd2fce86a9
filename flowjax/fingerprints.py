"""Tells whether a model is the one that a detector, a store or some token ids were made with.

Stored detectors hold these digests, so what goes into them is part of the detector format.
"""

import hashlib
import json
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from flowjax.data.prompts import PromptStyle
from flowjax.data.rows import Request
from flowjax.data.tokenizing import TextCodec
from flowjax.errors import DetectorError
from flowjax.models.architecture import Architecture
from flowjax.models.checkpoint import Checkpoint

_SAMPLE_TEXT = "Ünïcode  text, 1,234.5\nand 日本語 don't"
_SAMPLE_REQUESTS = (
    Request("qa", "question", "context"),
    Request("summarization", "", "context"),
    Request("dialogue", "question", "", (("system", "rules"), ("user", "a"), ("assistant", "b"))),
)


class Fingerprint(NamedTuple):
    """Digests that are the same in any folder, dtype or file layout."""

    architecture: str
    weights: str
    tokenizer: str
    template: str

    @property
    def model(self) -> str:
        """One digest of all that gives token ids their meaning."""
        return _digest([self.architecture, self.weights, self.tokenizer])

    def require(self, other: "Fingerprint", made_with: str, name: str) -> None:
        if different := [
            part for part in self._fields if getattr(self, part) != getattr(other, part)
        ]:
            raise DetectorError(
                f"This was made with {made_with}, and {name} differs from that in its "
                f"{', '.join(different)}. Use the same model, or train a detector for this one."
            )


def fingerprint(
    checkpoint: Checkpoint, arch: Architecture, codec: TextCodec, style: PromptStyle
) -> Fingerprint:
    vocabulary = sorted(codec.tokenizer.get_vocab().items())
    prompts = [
        codec.tokenizer.decode(codec.encode_prompt(each, style), clean_up_tokenization_spaces=False)
        for each in _SAMPLE_REQUESTS
    ]
    return Fingerprint(
        _digest(_computation(arch)),
        _digest(_weight_samples(checkpoint, arch)),
        _digest([vocabulary, codec.encode_answer(_SAMPLE_TEXT, "plain").ids]),
        _digest(prompts),
    )


def _computation(arch: Architecture) -> list[Any]:
    numbers = [arch.norm_eps, arch.logit_cap]
    for pattern in arch.patterns:
        numbers += [pattern.scale, pattern.window, pattern.soft_cap]
        if rope := pattern.rope:
            numbers += [rope.gain, rope.switch, *rope.frequencies, *(rope.long_frequencies or ())]
    # Five digits, since the last ones of a power depend on the maths library.
    rounded = [f"{number or 0:.4e}" for number in numbers]
    return [arch.family, arch.activation, arch.dim, arch.heads, arch.kv_heads, rounded]


def _weight_samples(checkpoint: Checkpoint, arch: Architecture) -> dict[str, str]:
    """Each vector whole and some rows of each matrix: any fine-tuning changes them."""
    samples = {}
    for name, (_, _, shape) in sorted(checkpoint.tensors.items()):
        if name == "lm_head.weight" and arch.tied_head:
            continue
        middle = shape[0] // 2
        values = checkpoint.read(
            name, slice(middle, min(middle + 4, shape[0])) if len(shape) > 1 else slice(None)
        )
        rounded = values.astype(np.float32).astype(ml_dtypes.bfloat16)
        samples[name] = hashlib.sha256(rounded.tobytes()).hexdigest()
    return samples


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
