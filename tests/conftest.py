import os

import pytest
import torch
from huggingface_hub.constants import HF_HOME


def pytest_configure():
    # The models are tiny, and test processes run side by side.
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Horizon's own, shared by the test processes, so that one run of the suite remembers nothing of the last."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)  # It would follow XDG_CACHE_HOME in a subprocess.
        base = tmp_path_factory.getbasetemp()
        patch.setenv("XDG_CACHE_HOME", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def trainers():
    """A list whose trainers are closed when the test ends."""
    made = []
    yield made
    for trainer in made:
        trainer.close()
