import pytest

from tests.evaluation.helpers import QUICK
from trl_adpo import evaluate


@pytest.fixture
def run(saved, photos, tmp_path):
    """A short evaluation of a tiny random LLaVA on six photos without labels."""

    def call(name="out", **settings):
        return evaluate(**({"model": saved("llava"), "data": photos, "output_dir": tmp_path / name} | QUICK | settings))

    return call
