import os

import pytest
import torch
from helpers import plain_dataset, train_small
from hypothesis import settings

from ibunet.networks.backbones import transunet
from ibunet.recipes import ROBUST

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tensors are tiny
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    """Keeps the records of single outputs out of the developer's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def small_transformer(monkeypatch):
    """In place of TransUNet's, which has 85 million parameters."""
    for name, size in {"WIDTH": 24, "LAYERS": 2, "HEADS": 3}.items():
        monkeypatch.setattr(transunet, name, size)


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Four scenes whose label values are far apart. Tests leave it as it is."""
    return plain_dataset(tmp_path_factory.mktemp("dataset"), values=(100, 2035))


@pytest.fixture(scope="session")
def quick_recipe():
    """Learns the scenes in a hundred steps."""
    return ROBUST.model_copy(update={"effects": ()})


@pytest.fixture(scope="session")
def model_folder(dataset, quick_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "model"
    train_small(dataset, folder, steps=120, recipe=quick_recipe)
    return folder
