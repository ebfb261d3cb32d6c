import os
import subprocess
import sys
import threading
from pathlib import Path

from huggingface_hub import ModelCard

from tests.training.hub_server import Hub

TOWER = {"tower.json", "tower.safetensors", "fingerprint.safetensors"}


def run_against_a_hub(client, model, tmp_path):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": hub.address,
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_ETAG_TIMEOUT": "60",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        command = [sys.executable, "-m", f"tests.training.{client}", model]
        try:
            subprocess.run(command, cwd=tmp_path, env=os.environ | environment, check=True, timeout=300)
        finally:
            hub.shutdown()
    return hub


def test_after_pushes_in_any_order_every_loader_gets_the_newest_weights(saved, tmp_path):
    assert "tester/copy@hardened" in run_against_a_hub("hub_orders", saved("llava"), tmp_path).repos


def test_pushes_upload_only_what_they_should_and_load_again(saved, tmp_path):
    hub = run_against_a_hub("hub_client", saved("llava"), tmp_path)
    assert hub.tokens == {"Bearer hf_made_up_secret"}
    assert hub.private["tester/full"]
    names = {repo.split("/")[1]: set(files) for repo, files in hub.repos.items()}
    assert names["tower"] == TOWER | {"README.md"}
    assert names["latest"] == {f"tower/{name}" for name in TOWER}
    assert names["adapter"] == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "tower.json",
        "fingerprint.safetensors",
        "README.md",
    }
    assert {name for name in names["full"] if "/" not in name} == names["base"] | {"README.md"}
    assert {name.split("/")[0] for name in names["full"] if "/" in name} == {"tower", "checkpoint-1", "checkpoint-2"}
    assert (tmp_path / "full" / "completions.jsonl").is_file()
    uploaded = [content for files in hub.repos.values() for content in files.values()]
    assert not any(
        secret in content for content in uploaded for secret in (b"made_up_secret", b'"chosen":', os.fsencode(tmp_path))
    )

    card = ModelCard(hub.repos["tester/full"]["README.md"].decode())
    assert (card.data.base_model, card.data.pipeline_tag) == ("tester/base", "image-text-to-text")
    assert all(
        text in card.text for text in ("up to 4/255", "| full | quick 4/255 |", "own check", "| attack_steps | 2 |")
    )
