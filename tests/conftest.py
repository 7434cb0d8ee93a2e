import os
import subprocess
import sys
from pathlib import Path

import pytest

from rubric_rm.vision import do_without_torchvision
from tests.tiny_model import build_tiny_model, build_tiny_reward_model
from tests.tiny_vision_models import build_idefics3, build_qwen2_vl

REPOSITORY = Path(__file__).resolve().parents[1]

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
# Tiny models gain nothing from threads, and lose much when the cores are shared.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        starts_the_server = item.path.parent == REPOSITORY / "tests/serving"
        if starts_the_server or {"rubric_rm", "browser", "shared_data"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared_data():
    folder = REPOSITORY.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data sets in ../shared/data, which are not part of the repository")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a random two-layer Llama and a ChatML tokenizer, built without a download."""
    return build_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def tiny_reward_model(tmp_path_factory):
    """The folder of a random scalar reward model of the same size."""
    return build_tiny_reward_model(tmp_path_factory.mktemp("tiny-reward-model"))


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    do_without_torchvision()
    builders = {"idefics3": build_idefics3, "qwen2_vl": build_qwen2_vl}
    return {name: build(tmp_path_factory.mktemp(name)) for name, build in builders.items()}


@pytest.fixture(params=["idefics3", "qwen2_vl"])
def vision_model(request, vision_models):
    """The folder of a tiny vision-language model, of each architecture in turn."""
    return vision_models[request.param]


@pytest.fixture(scope="session")
def rubric_rm():
    """Run the real command in its own process. Fails the test on a traceback, or if `ok` does not match the exit."""

    def run(*arguments, ok=True, env=None, cwd=None, timeout=900):
        done = subprocess.run(
            [sys.executable, "-m", "rubric_rm", *map(str, arguments)],
            capture_output=True,
            text=True,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            timeout=timeout,
        )
        assert (done.returncode == 0) == ok, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time of day, and parallel workers must give a test the same name."""
    return argname if isinstance(val, bytes) else None
