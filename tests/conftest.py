import os
import tempfile

# Before JAX starts. Tests that need several devices set up processes of their own.
if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    # The models are tiny, so nearly all of the time would go to optimising their code.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share a GPU
# One cache for this run's workers and child processes, in place of the user's own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _COMPILED = tempfile.TemporaryDirectory(prefix="flowjax-tests-", ignore_cleanup_errors=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ.get("FLOWJAX_TEST_CACHE", _COMPILED.name)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import pytest
from hypothesis import settings

import flowjax
from flowjax.models.programs import make_room_for_programs
from tests.support.checkpoints import save_tiny_model
from tests.support.rows import QUICK, planted_rows
from tests.support.tokenizer import save_tokenizer

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup():
    make_room_for_programs()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random checkpoint, by its name in `TINY_CONFIGS`."""
    folders = {}

    def folder(name):
        if name not in folders:
            folders[name] = save_tiny_model(name, tmp_path_factory.mktemp(name))
            save_tokenizer(folders[name], chat=name != "gpt2")
        return folders[name]

    return folder


@pytest.fixture(scope="session")
def model(tiny):
    return flowjax.LanguageModel(tiny("text"), dtype="float32")


@pytest.fixture(scope="session")
def detector_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("detector")
    flowjax.train(planted_rows(80), model=model, config=QUICK, out=path)
    return path


@pytest.fixture
def detector(detector_path, model):
    return flowjax.Detector.load(detector_path, model=model)
