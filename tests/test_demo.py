"""The quick start, on the pretrained tower. It downloads facebook/dinov2-small."""

import json

import pytest
from PIL import Image

from tests.training.helpers import stock
from trl_adpo import transplant
from trl_adpo.cli import main
from trl_adpo.demo.pocket import fit_pocket_model
from trl_adpo.demo.shapes import draw_shapes
from trl_adpo.evaluation import evaluate


def test_the_demo_hardens_a_tower_that_also_protects_a_larger_model(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("trl_adpo.demo.quick_start._HELD_OUT", 32)  # attacking all 100 is half of the demo's time
    main(["demo", "--output_dir", str(demo := tmp_path / "demo")])
    summary = json.loads((demo / "summary.json").read_text())
    assert summary["original"]["attacked"] <= 0.1
    assert summary["hardened"]["attacked"] >= 0.8
    assert summary["hardened"]["clean"] >= summary["original"]["clean"] - 1 / 32 > 0.9
    assert "hardened" in capsys.readouterr().out
    assert Image.open(demo / "before-after.png").width > 500
    assert "<h1>" in (demo / "report.html").read_text()
    assert type(stock(demo / "hardened")[0]).__name__ == "LlavaForConditionalGeneration"
    with pytest.raises(SystemExit):
        main(["demo", "--output_dir", str(demo)])

    for part in fit_pocket_model(*draw_shapes(256, seed=1000), width=128, layers=3, seed=1):
        part.save_pretrained(tmp_path / "larger")
    models = [tmp_path / "larger", transplant(demo / "hardened", tmp_path / "larger", tmp_path / "transplanted")]
    settings = {"epsilon": "4/255", "limit": 16, "max_completion_length": 8, "examples": 0}
    results = evaluate(
        model=models, data=demo / "held-out" / "labels.jsonl", output_dir=tmp_path / "scores", **settings
    )
    assert results["differences"][-1]["interval"][0] > 30

    gate = f"evaluate --data {demo}/held-out/labels.jsonl --limit 16 --epsilon 4/255 --examples 0 --fail_under 80"
    main(f"{gate} --model {demo}/original {demo}/hardened --max_clean_drop 7 --output_dir {tmp_path}/passes".split())
    with pytest.raises(SystemExit, match="1"):
        main(f"{gate} --model {demo}/original --output_dir {tmp_path}/fails".split())
