"""Finds hallucinations in a language model's answers from the flow of its state through depth.

Names are imported on first use, so that `flowjax --help` need not wait for JAX.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "answering": ["generate_answers", "iter_answers"],
    "config": ["Config", "load_config"],
    "data.readers": ["RowFile", "read_rows"],
    "data.writing": ["write_rows"],
    "decoding.loop": ["generate", "resume"],
    "decoding.sampling": ["Sampling"],
    "decoding.state": ["rollback"],
    "detector": ["Detector"],
    "errors": ["FlowjaxError"],
    "experiment": ["Experiment", "load_experiment"],
    "flow.contributions": ["component_contributions"],
    "flow.frames": ["Frames", "fit_frames"],
    "flow.norms": ["BoundaryNorms"],
    "flow.readout": ["top_tokens"],
    "flow.settings": ["FlowSettings"],
    "flow.signatures": ["SIGNATURES", "flow_signatures"],
    "flow.subspace": ["fit_subspace"],
    "flow.transport": ["geometric_drift", "procrustes"],
    "flow.windows": ["depth_windows"],
    "labelling.judge": ["Judge"],
    "labelling.labels": ["iter_labels", "label"],
    "language_model": ["LanguageModel"],
    "models.decoder": ["trace"],
    "models.layout": ["Layout"],
    "models.loading": ["load_model"],
    "models.sharding": ["make_mesh"],
    "refinement.clamp": ["clamp_step", "refine"],
    "refinement.settings": ["ClampSettings", "RepairSettings"],
    "report.page": ["write_report"],
    "running": ["run_experiment"],
    "store": ["SignatureStore"],
    "training": ["extract", "train"],
    "validator.settings": ["ValidatorSettings"],
    "validator.validator": ["Validator"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'flowjax' has no attribute {name!r}")
    return getattr(import_module(f"flowjax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
