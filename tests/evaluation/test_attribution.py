import numpy as np

from flowjax import make_mesh
from flowjax.evaluation.attribution import attribute_answers, feature_groups
from tests.support.evidence import planted_fit, planted_samples


def test_a_planted_feature_has_the_most_mass_and_its_occlusion_clears_the_answer():
    validator, marked = planted_fit().validator, planted_samples(30, 2)[::3]
    found = attribute_answers(validator, [sample.evidence for sample in marked], make_mesh())
    mass, occlusion, depth_mass = (np.mean(part, axis=0) for part in zip(*found, strict=True))
    planted = list(feature_groups(validator)).index("attention")
    assert mass.argmax() == occlusion.argmin() == planted and depth_mass.argmax() == 2
    assert occlusion[planted] < -3 * np.abs(np.delete(occlusion, planted)).max()
