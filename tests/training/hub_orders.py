"""Run by test_hub.py in a process of its own: pushes to one repository, in every order."""

import sys
from itertools import product
from pathlib import Path

import torch
from huggingface_hub import HfApi, snapshot_download
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file

from tests.training.helpers import stock, trainer_for, weights
from trl_adpo.models.tower import find_tower
from trl_adpo.shipping.reading import read_hardened

base, hub = sys.argv[1], HfApi(token="hf_made_up_secret")


def trained(name, lora, **settings):
    trainer = trainer_for(base, name, extra={"peft_config": lora}, hub_token=hub.token, **settings)
    trainer.train()
    return trainer


def assert_serves_only(repo, trainer, revision=None):
    folder = Path(snapshot_download(repo, revision=revision))
    expected = load_file(Path(trainer.args.output_dir, "tower", "tower.safetensors"))
    towers = [read_hardened(str(folder), None).weights] if any(folder.rglob("tower.safetensors")) else []
    towers += map(load_file, folder.rglob("tower.safetensors"))
    for adapter in folder.rglob("adapter_config.json"):
        towers.append(weights(find_tower(PeftModel.from_pretrained(stock(base)[0], adapter.parent).merge_and_unload())))
    if (folder / "config.json").is_file():
        towers.append(weights(find_tower(stock(folder)[0])))
        assert [path.name for path in folder.glob("*.safetensors*")] == ["model.safetensors"]  # vLLM reads them all
    assert towers
    for tower in towers:
        torch.testing.assert_close(tower, expected)
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


old, full = trained("old", LoraConfig(r=2), learning_rate=1e-2), trained("full", None)
new = trained("new", LoraConfig(r=2), learning_rate=2e-2)
pushes = [(new, "model"), (new, "adapter"), (full, "tower"), (new, "tower")]
for number, (first, (trainer, second)) in enumerate(product(("model", "tower", "adapter"), pushes)):
    old.hub_model_id = trainer.hub_model_id = hub.create_repo(f"tester/order-{number}").repo_id
    old.push_to_hub(artefact=first)
    trainer.push_to_hub(artefact=second)
    assert_serves_only(trainer.hub_model_id, trainer)

stock(base)[0].save_pretrained("copy", max_shard_size="40KB")
for name in ("pytorch_model.bin", "onnx/vision_encoder.onnx", "LICENSE", "notes/mine.safetensors"):
    Path("copy", name).parent.mkdir(exist_ok=True)
    Path("copy", name).write_text("older")
full.hub_model_id = hub.create_repo("tester/copy").repo_id
hub.upload_folder(repo_id=full.hub_model_id, folder_path="copy")
full.push_to_hub(revision="hardened")
names = assert_serves_only(full.hub_model_id, full, "hardened")
assert {"LICENSE", "notes/mine.safetensors"} <= names
assert not {"pytorch_model.bin", "onnx/vision_encoder.onnx"} & names
assert "pytorch_model.bin" in hub.list_repo_files(full.hub_model_id)
