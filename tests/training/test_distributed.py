"""Two real processes, on the CPU with gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training import ranks
from tests.training.helpers import changed, given_pairs, stock, trainer_for, weights
from trl_adpo import attack_folder, evaluate
from trl_adpo.shipping import HardenedTower


def launch(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
    command += ["--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", "-m", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment) as launcher:
        try:
            assert launcher.wait(timeout=300) == 0
        finally:
            launcher.terminate()  # unlike a kill, this also ends the ranks


@pytest.mark.parametrize(
    ("stage", "lora"), [("", ""), ("2", ""), ("3", ""), ("3", "lora")], ids=["ddp", "zero2", "zero3", "zero3-lora"]
)
def test_two_ranks_train_evaluate_save_and_resume(saved, tmp_path, stage, lora):
    ranks.write_photos(tmp_path)
    launch("tests.training.uncompiled", ranks.__file__, saved("llava"), tmp_path, stage, lora, saved("siglip"))
    for method in () if lora else ranks.MATCHER_METHODS:
        ranks.train_matcher(saved("siglip"), tmp_path / "one", method)
        two, one = (HardenedTower.load(each / f"matcher-{method}" / "tower") for each in (tmp_path, tmp_path / "one"))
        assert two.blend == one.blend
        assert (one.blend < 1) == (method == "tecoa")
        torch.testing.assert_close(two.weights, one.weights, atol=1e-4, rtol=0)
    original, given, whole, resumed = (
        weights(stock(folder, dtype=torch.float32)[0])
        for folder in (saved("llava"), *(tmp_path / name for name in ("given", "whole", "resumed")))
    )

    alone = trainer_for(
        saved("llava"),
        tmp_path / "alone",
        given_pairs(),
        extra={"peft_config": ranks.lora_config() if lora else None},
        **ranks.GIVEN,
    )
    alone.train()
    alone.save_model()
    assert max((given[name] - original[name]).abs().max() for name in given) > 1e-4
    torch.testing.assert_close(given, weights(stock(tmp_path / "alone")[0]), atol=1e-6, rtol=0)

    if lora:  # this run is in bfloat16
        original = {name: weight.bfloat16().float() for name, weight in original.items()}
    assert changed(original, whole)
    assert all("vision_tower" in name for name in changed(original, whole))
    assert not changed(whole, resumed)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["mode"], report["sharded"]) == ("DEEPSPEED" if stage else "MULTI_CPU", stage == "3")
    assert (report["skipped_images"][-1], report["eval_skipped_images"], report["untrained"]) == (1, [1, 1], 1)
    if stage:
        states = [
            torch.load(path, weights_only=False)
            for path in (tmp_path / "whole" / "checkpoint-2").rglob("*model_states.pt")
        ]
        assert states
        assert not any("language_model" in name for state in states for name in state["module"])
        assert not any(state.get("frozen_param_fragments") for state in states)


def test_two_ranks_share_an_attack_and_an_evaluation(saved, photos, tmp_path):
    common = {"model": saved("llava"), "steps": 2, "epsilon": "8/255", "batch_size": 1}
    flags = [word for name, value in common.items() for word in (f"--{name}", value)]
    launch("trl_adpo", "attack", "--images", photos, "--output_dir", tmp_path / "attacked", *flags)
    attack_folder(images=photos, output_dir=tmp_path / "attacked-alone", **common)
    for name in ("photos.jsonl", *(f"{index}.png" for index in range(6))):
        assert (tmp_path / "attacked" / name).read_bytes() == (tmp_path / "attacked-alone" / name).read_bytes()

    launch("trl_adpo", "evaluate", "--data", photos, "--output_dir", tmp_path / "scored", *flags)
    alone = evaluate(data=photos, output_dir=tmp_path / "scored-alone", examples=0, **common)
    assert json.loads((tmp_path / "scored" / "results.json").read_text())["scores"] == alone["scores"]
