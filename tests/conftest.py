import gc
import multiprocessing
import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny; parallelism comes from pytest-xdist

import pytest
from transformers import set_seed

from tests import tiny

multiprocessing.set_forkserver_preload(["trl_adpo.training.trainer"])  # or each data loader's worker imports it anew


def pytest_runtest_setup():
    """Random weights and inputs must not depend on which tests a worker ran before."""
    set_seed(0)


def pytest_runtest_call():
    """Nor on whether a shared fixture was made just now."""
    set_seed(0)


def pytest_runtest_logstart():
    """What outlives a test is mostly imported code. Sweeping it again and again would be a quarter of a short test."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports each of its frozen objects as a leak


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved("llava")` is the folder of a tiny random model of that family, with its processor."""
    folders = {}

    def get(family, **options):
        key = (family, repr(options))
        if key not in folders:
            folders[key] = str(tmp_path_factory.mktemp(family))
            for part in tiny.build(family, **options):
                part.save_pretrained(folders[key])
        return folders[key]

    return get


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for index, image in enumerate(tiny.images(6)):
        image.save(folder / f"{index}.png")
    return folder
