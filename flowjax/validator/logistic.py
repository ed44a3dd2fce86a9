"""Logistic regression with a Gaussian prior, for calibration curves and for probes."""

import numpy as np
from jaxtyping import ArrayLike, Float
from scipy.special import expit


def fit_logistic(
    features: Float[np.ndarray, "row feature"],
    targets: Float[np.ndarray, " row"],
    precision: ArrayLike,
    prior: ArrayLike = 0.0,
) -> Float[np.ndarray, " feature"]:
    """The most probable weights. For an intercept, give a column of ones a low `precision`."""
    start = np.zeros(features.shape[1]) + prior

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, pull = features @ weights, precision * (weights - start)
        value = np.sum(np.logaddexp(0, logits) - targets * logits) + pull @ (weights - start) / 2
        return value, (expit(logits) - targets) @ features + pull

    from scipy.optimize import minimize  # slow to import

    return minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 100}).x
