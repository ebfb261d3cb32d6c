"""The files in version_1/ are as release 0.1.0 wrote them, for the tiny LLaVA and two photos."""

import json
import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.evaluation.helpers import scores
from trl_adpo import attack_folder, evaluate
from trl_adpo.evaluation import load_results
from trl_adpo.evaluation.report.table import print_results
from trl_adpo.evaluation.results.store import describe
from trl_adpo.evaluation.samples import digest
from trl_adpo.evaluation.sampling import read_samples
from trl_adpo.files import read_json, write_json
from trl_adpo.models import load_vlm
from trl_adpo.shipping import HardenedTower
from trl_adpo.shipping.card import CardDetails, model_card

STORED = Path(__file__).parent / "version_1"
SETTINGS = {"model": "model", "epsilon": 0.01, "steps": 2, "max_completion_length": 4}


@pytest.fixture
def stored(saved, tmp_path, monkeypatch):
    """Those folders in the working directory, with the model, photos and records that go with them."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "work"))
    shutil.copytree(saved("llava"), "model")
    Path("photos").mkdir()
    for index, (image, attacked) in enumerate(zip(tiny.images(2), tiny.images(2, seed=1), strict=True)):
        image.save(f"photos/{index}.png")
        attacked.save(f"attacked/{index}.png")
    for index, line in enumerate(Path("attacked/photos.jsonl").read_text().splitlines()):
        write_json(Path(f"attacked/records/{index:06d}.json"), json.loads(line))
    write_json(Path("report/records/0/2/000000.json"), {"score": 100})
    # The bytes of a PNG or of random weights may change with a library's version.
    made_here = {"data_sha256": digest(read_samples("photos")[1]), **describe(load_vlm("model"))}
    for path in (Path("attacked/attack.json"), Path("report/settings.json")):
        write_json(path, {name: made_here.get(name, value) for name, value in read_json(path).items()})


def test_results_open_whole_with_a_warning(capsys):
    before, results = read_json(STORED / "report" / "results.json"), load_results(STORED / "report")
    for old, new in zip(before["scores"], results["scores"], strict=True):
        assert (old | {"epsilon": old["epsilon"] and 2 / 255}).items() <= new.items()
    assert all(results[name] == before[name] for name in before.keys() - {"format_version", "scores", "flags"})
    print_results(results)
    for text in (
        capsys.readouterr().out,
        model_card(HardenedTower({}, {}), "model", "here", CardDetails(results=results)),
    ):
        assert "quick 2/255" in text
        assert "may be too high" in text


def test_a_later_format_is_refused(tmp_path):
    write_json(tmp_path / "results.json", {"format_version": 3, "scores": []})
    with pytest.raises(ValueError, match="Upgrade"):
        load_results(tmp_path)


def test_an_evaluation_is_kept_whole_and_scored_anew(stored):
    before = {path.relative_to("report"): path.read_bytes() for path in Path("report").rglob("*.json")}
    with pytest.raises(ValueError, match="seed was 0"):
        evaluate(**SETTINGS, data="photos", output_dir="report", seed=1)
    results = evaluate(**SETTINGS, data="photos", output_dir="report")
    assert scores(results) == scores(evaluate(**SETTINGS, data="photos", output_dir="fresh"))
    assert {name: Path("report/version-1", name).read_bytes() for name in before} == before


def test_an_attack_folder_resumes_and_is_scored(stored):
    manifest, first = Path("attacked/attack.json").read_bytes(), Path("attacked/0.png").read_bytes()
    Path("attacked/records/000001.json").unlink()
    assert attack_folder(**SETTINGS, images="photos", attack="output", output_dir="attacked")["photos"] == 2
    assert (Path("attacked/attack.json").read_bytes(), Path("attacked/0.png").read_bytes()) == (manifest, first)
    results = evaluate(model="model", data="photos", attacked_dir="attacked", output_dir="transfer")
    assert results["scores"][-1]["count"] == 2
