"""Detectors that repair everything, so that tests need not depend on what one has learnt."""

import copy

import jax
import numpy as np

import flowjax
from experiments.benchmarks.bench import untrained_validator
from flowjax.evaluation.baselines import Probes
from flowjax.recipe import Recipe
from flowjax.validator.calibration import Calibration, RepairRule
from tests.support.rows import QUICK, mixed_rows


def eager(detector, threshold=0.0, margin=0.0):
    detector, rule = copy.copy(detector), RepairRule(threshold, margin)
    detector.calibration = Calibration(repair={"general/short": rule, "qa/short": rule})
    return detector


def random_detector(model):
    config, random = flowjax.load_config(QUICK), np.random.default_rng(0)
    recipe = Recipe.calibrate(model, config, mixed_rows(6, longest=4), progress=False)
    validator = jax.tree.map(
        lambda part: part + np.float32(0.1 * random.normal(size=part.shape)),
        untrained_validator(model.arch, config),
    )
    return eager(flowjax.Detector(recipe, validator, None, Probes({}), np.zeros(1), {}).use(model))
