import os

# Tests run side by side, and threads that spin while they wait would starve one another.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import settings

from tests.helpers import TINY_TRAINING, write_images
from timm_hdarts import api

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["HDARTS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seed_and_limit_threads():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    write_images(root / "train", {"blue": 16, "green": 16, "red": 16})
    write_images(root / "test", {"blue": 5, "green": 4, "red": 4}, seed=1)
    return root


@pytest.fixture(scope="session")
def trained_run_directory(images, tmp_path_factory):
    """A finished training run, which tests must not change."""
    output_directory = tmp_path_factory.mktemp("trained")
    api.train("hdarts_cifar", images, output_directory, api.TrainSettings(**TINY_TRAINING | {"epochs": 10}))
    return output_directory
