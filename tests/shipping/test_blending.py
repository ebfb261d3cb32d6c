import pytest
import torch
from peft import LoraConfig
from transformers import CLIPVisionModel

from tests.evaluation.helpers import QUICK
from tests.training.helpers import stock, trainer_for, weights
from trl_adpo import evaluate, export, transplant
from trl_adpo.cli import main
from trl_adpo.models.tower import find_tower
from trl_adpo.shipping import HardenedTower


def trained(saved, folder, **extra):
    trainer = trainer_for(saved("llava"), folder, learning_rate=1e-2, save_strategy="steps", extra=extra)
    trainer.train()
    trainer.save_model()
    return folder


@pytest.fixture(scope="module")
def hardened(saved, tmp_path_factory):
    return trained(saved, tmp_path_factory.mktemp("hardened"))


def test_transplant_and_export_go_a_share_of_the_way(saved, hardened, tmp_path):
    start, end = (weights(find_tower(stock(folder)[0])) for folder in (saved("llava"), hardened))
    expected = {name: 0.75 * start[name] + 0.25 * end[name] for name in start}
    main(f"transplant --encoder {hardened} --model {saved('llava')} --blend 0.25 --output_dir {tmp_path}/a".split())
    torch.testing.assert_close(weights(find_tower(stock(tmp_path / "a")[0])), expected)
    assert "25% of the way" in (tmp_path / "a" / "README.md").read_text()

    half = export(hardened, tmp_path / "half", original=saved("llava"), blend=0.5)
    quarter = export(half, tmp_path / "quarter", original=saved("llava"), blend=0.5)
    torch.testing.assert_close(weights(CLIPVisionModel.from_pretrained(quarter)), expected)
    assert HardenedTower.load_record(quarter / "tower").blend == 0.25


@pytest.mark.parametrize("part", ["", "checkpoint-2"])
def test_evaluate_scores_the_weights_that_transplant_writes(saved, hardened, photos, tmp_path, part):
    settings = {"data": photos, **QUICK}
    results = evaluate(
        model=[saved("llava"), hardened / part], blend=[0.5, 0.25], output_dir=tmp_path / "a", **settings
    )
    assert [model["blend"] for model in results["models"]] == [1, 0.25, 0.5, 1]
    assert "by blend" in (tmp_path / "a" / "report.html").read_text()
    shipped = transplant(hardened, saved("llava"), tmp_path / "shipped", blend=0.5)
    (alone,) = evaluate(model=shipped, output_dir=tmp_path / "b", **settings | {"epsilon": 0})["models"]
    assert alone["weights_sha256"] == results["models"][2]["weights_sha256"]


def test_an_adapter_blends_as_its_merged_model_does(saved, photos, tmp_path):
    folder = trained(saved, tmp_path / "lora", peft_config=LoraConfig(r=2))
    settings = {"data": photos, "blend": 0.5, **QUICK, "epsilon": 0}
    merged, adapter = (
        evaluate(model=[saved("llava"), last], output_dir=tmp_path / f"scores-{last.name}", **settings)["models"]
        for last in (folder, folder / "adapter")
    )
    assert merged[1]["weights_sha256"] == adapter[1]["weights_sha256"] != merged[2]["weights_sha256"]


def test_a_blend_needs_the_original_and_a_share(saved, hardened, photos, tmp_path):
    other, out = saved("llava", tower_seed=1), tmp_path / "out"
    for call, message in (
        (lambda: export(hardened, out, blend=0.5), "Name it in `original`"),
        (lambda: export(hardened, out, original=other, blend=0.5), "different tower"),
        (lambda: transplant(hardened, saved("llava"), out, blend=50), "at most 1"),
        (lambda: transplant(hardened, saved("llava"), out, change_resolution=True, blend=0.5), "change_resolution"),
        (lambda: evaluate(model=hardened, data=photos, blend=0.5, output_dir=out), "original first"),
        (lambda: evaluate(model=[other, hardened], data=photos, blend=0.5, output_dir=out), "different tower"),
        (lambda: evaluate(model=[other, hardened], data=photos, blend=float("nan"), output_dir=out), "more than 0"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert not out.exists()
