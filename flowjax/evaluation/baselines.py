"""What a detector has to beat. As with the detector, higher means more likely hallucinated."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from flowjax.data.batching import grouped
from flowjax.data.rows import Row, read_answer, read_request
from flowjax.evidence.channels import STATE_DEPTHS, Evidence
from flowjax.validator.logistic import fit_logistic
from flowjax.validator.selection import auroc
from flowjax.validator.targets import Sample

_PROBED = STATE_DEPTHS.index(0.75)
_PROBES = ("prompt_probe", "hidden_state_probe")
_PRECISIONS = (3e1, 3e2, 3e3, 3e4)
_POOLED = "all"
_LEAST_ROWS_OF_A_CLASS = 30


@dataclass(frozen=True, eq=False)
class Probes:
    """Logistic regressions on the state three quarters of the way up.

    One reads the prompt's last token, and one the mean over the answer's positions. A kind of
    answer that has enough rows gets probes of its own, so that a mix does not handicap them.
    """

    weights: Mapping[str, Float[np.ndarray, "2 dim_and_one"]]

    @classmethod
    def fit(cls, train: Sequence[Sample], validation: Sequence[Sample]) -> "Probes":
        sets = {_POOLED: (train, validation)}
        for members in grouped([sample.kind for sample in train]):
            own = [train[index] for index in members]
            held_out = [sample for sample in validation if sample.kind == own[0].kind]
            enough = _rarer_class(own) >= _LEAST_ROWS_OF_A_CLASS and _rarer_class(held_out)
            if enough and len(own) < len(train):
                sets[own[0].kind] = own, held_out
        return cls({kind: _fit_probes(*samples) for kind, samples in sets.items()})

    def of_kind(self, kind: str) -> Float[np.ndarray, "2 dim_and_one"]:
        return self.weights.get(kind, self.weights[_POOLED])

    def arrays(self) -> dict[str, np.ndarray]:
        return {kind.replace("/", "_"): weights for kind, weights in self.weights.items()}

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray]) -> "Probes":
        return cls({name.replace("_", "/"): weights for name, weights in arrays.items()})


def answer_baselines(row: Row, evidence: Evidence, probes: np.ndarray) -> dict[str, float]:
    probed = (_probe_inputs(evidence) * probes).sum(axis=1)
    return {
        "length": len(read_answer(row)),
        "word_overlap": _unshared_words(row),
        "log_probability": -float(evidence["confidence"][1:, 0].mean()),
        **dict(zip(_PROBES, probed.tolist(), strict=True)),
    }


def token_baselines(evidence: Evidence, probes: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "word_overlap": 1 - evidence["copying"][1:, :2].max(axis=1),
        "log_probability": -np.array(evidence["confidence"][1:, 0]),
        "hidden_state_probe": evidence["states"][1:, _PROBED] @ probes[1, :-1] + probes[1, -1],
    }


def _unshared_words(row: Row) -> float:
    """One minus word overlap: the share of the answer's words that the prompt does not hold."""
    request = read_request(row)
    prompt = " ".join([request.context, request.question, *(text for _, text in request.history)])
    known, words = set(_words(prompt)), _words(read_answer(row))
    return sum(word not in known for word in words) / max(len(words), 1)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _rarer_class(samples: Sequence[Sample]) -> int:
    return int(np.bincount([sample.label for sample in samples], minlength=2).min())


def _probe_inputs(evidence: Evidence) -> Float[np.ndarray, "2 dim_and_one"]:
    states = evidence["states"][:, _PROBED].astype(np.float32)
    return np.pad([states[0], states.mean(axis=0)], ((0, 0), (0, 1)), constant_values=1)


def _fit_probes(train: Sequence[Sample], validation: Sequence[Sample]) -> np.ndarray:
    labels, held_labels = (np.array([s.label for s in part]) for part in (train, validation))

    def fit(inputs: np.ndarray, held_inputs: np.ndarray) -> np.ndarray:
        mean, deviation = inputs.mean(axis=0), inputs.std(axis=0) + 1e-3
        mean[-1], deviation[-1] = 0, 1
        standardised, tried = (inputs - mean) / deviation, []
        for strength in _PRECISIONS:
            precision = np.append(np.full(len(mean) - 1, strength), 1e-2)
            weights = fit_logistic(standardised, labels, precision) / deviation
            weights[-1] -= weights @ mean
            tried.append(weights)
        return max(tried, key=lambda weights: auroc(held_labels, held_inputs @ weights))

    both = (np.stack([_probe_inputs(s.evidence) for s in part], 1) for part in (train, validation))
    return np.stack([fit(*pair) for pair in zip(*(x.astype(float) for x in both), strict=True)])
