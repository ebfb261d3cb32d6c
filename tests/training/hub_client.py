"""Run by test_hub.py in a process of its own, because huggingface_hub reads its endpoint when it is imported."""

import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from peft import LoraConfig

from tests import tiny
from tests.training.helpers import changed, pictures, stock, trainer_for, weights
from trl_adpo import evaluate

TOKEN = "hf_made_up_secret"


def run_snippet(repo):
    scope = {}
    exec(Path(hf_hub_download(repo, "README.md")).read_text().split("```python")[1].split("```")[0], scope)
    return scope


base = "tester/base"
for part in stock(sys.argv[1]):
    part.push_to_hub(base, token=TOKEN)
tiny.images(1)[0].save("photo.jpg")
Path("full").mkdir()
for private in ("notes.json", "photo.jpg"):
    Path("full", private).write_text("private")

hub = {"push_to_hub": True, "hub_token": TOKEN, "hub_always_push": True, "save_strategy": "steps", "save_steps": 1}
settings = {
    "log_completions": True,
    "check_photos": 2,
    "hub_model_id": "tester/full",
    "hub_strategy": "all_checkpoints",
    "hub_private_repo": True,
}
full = trainer_for(base, "full", extra={"eval_dataset": pictures()}, **hub, **settings)
full.train()
full.evaluate()
full.save_model()
evaluate(model=[base, "tester/full"], data="photo.jpg", epsilon="4/255", steps=1, examples=0, output_dir="measured")
full.push_to_hub(results="measured/results.json")
assert not changed(weights(full.model), weights(run_snippet("tester/full")["model"]))

resumed = trainer_for(base, "resumed")
resumed.train(Path(snapshot_download("tester/full"), "checkpoint-1"))
assert not changed(weights(full.model), weights(resumed.model))

for artefact in ("adapter", "tower"):
    extra = {"peft_config": LoraConfig(r=2)}
    lora = trainer_for(
        base, artefact, extra=extra, hub_model_id=f"tester/{artefact}", hub_token=TOKEN, learning_rate=1e-2
    )
    lora.train()
    lora.push_to_hub(artefact=artefact)
    loaded = run_snippet(f"tester/{artefact}").get("model") or stock("hardened")[0]
    assert changed(weights(loaded), weights(stock(base)[0]))
    torch.testing.assert_close(weights(loaded), weights(stock(artefact)[0]))

trainer_for(base, "latest", hub_model_id="tester/latest", **hub).train()
