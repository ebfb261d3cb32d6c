import gc
import json
import logging

import numpy as np
import pytest
import torch
from datasets import Dataset, Image
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader
from transformers import BitsAndBytesConfig, LlamaModel, TrainerCallback

from tests import tiny
from tests.training.helpers import (
    PAPER,
    PROMPT,
    changed,
    config,
    given_pairs,
    logged,
    pictures,
    stock,
    trainer_for,
    weights,
)
from trl_adpo import AdPOTrainer, DataCollatorForAdPO, attack, load_images
from trl_adpo.images import to_picture
from trl_adpo.models import load_vlm
from trl_adpo.models.tower import tower_prefix
from trl_adpo.training import attack as attack_module

LORA = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", tiny.TRAINABLE)
def test_every_family_trains_its_tower_only_and_reloads(saved, tmp_path, family, lora):
    trainer = trainer_for(
        saved(family), tmp_path, extra={"peft_config": lora}, weight_decay=0.1, activation_checkpointing=True
    )
    trainer.train()
    trainer.save_model()

    original, hardened = load_vlm(saved(family)), load_vlm(str(tmp_path))
    moved = changed(weights(original.model), weights(hardened.model))
    assert moved
    assert all(name.startswith(tower_prefix(original.model)) and "merger" not in name for name in moved)
    assert hardened.processor.image_processor.to_dict() == original.processor.image_processor.to_dict()
    assert hardened.model.generation_config.to_diff_dict() == original.model.generation_config.to_diff_dict()
    assert hardened.config.get_text_config().use_cache

    hardened.preprocess, hardened.chat = trainer.vlm.preprocess, trainer.vlm.chat  # training may use fewer tiles
    trainer.model.eval()
    batch = [to_picture(image) for image in tiny.images(2)]
    logits = [vlm.score(vlm.view(batch, [PROMPT] * 2), [[5, 6]] * 2).logits for vlm in (trainer.vlm, hardened)]
    torch.testing.assert_close(*logits, atol=2e-4, rtol=0)
    assert attack(str(tmp_path), tiny.images(1), "output", steps=1)[0].size == tiny.SIZES[0]


def test_one_language_model_and_a_frozen_tower_as_the_reference(saved, tmp_path):
    def language_models():
        gc.collect()
        return sum(type(thing) is LlamaModel for thing in gc.get_objects())

    folder, before = saved("llava"), language_models()
    trainer = trainer_for(folder, tmp_path)
    original = weights(trainer.vlm.tower)
    trainer.train()
    assert language_models() == before + 1
    assert not changed(original, weights(trainer.ref_model))
    moved = changed(original, weights(trainer.vlm.tower))
    assert moved
    assert not any("layers.2." in name or "post_layernorm" in name for name in moved)  # LLaVA reads layer -2


@pytest.mark.parametrize(("settings", "pairs"), [(PAPER, 4), ({}, 1)])
def test_each_tower_encodes_each_picture_once(saved, tmp_path, settings, pairs):
    trainer = trainer_for(saved("llava"), tmp_path, max_steps=1, attack_steps=3, **settings)
    counts = {"policy": 0, "reference": 0}
    for name, tower in (("policy", trainer.vlm.tower), ("reference", trainer.ref_model)):
        tower.register_forward_pre_hook(
            lambda _, inputs, name=name: counts.update({name: counts[name] + len(inputs[0])})
        )
    trainer.train()
    assert counts == {"policy": 4 * (3 + 1) + pairs, "reference": 4 + pairs}


def test_the_attack_uses_its_whole_budget_and_leaves_no_gradient(saved):
    model, processor = stock(saved("llava"))
    batch = DataCollatorForAdPO(model, processor, epsilon="4/255", prompt=PROMPT)(
        [{"images": [image]} for image in tiny.images(4)]
    )
    for clean, attacked in zip(batch["images"], batch["adversarial_images"], strict=True):
        change = np.abs(np.array(attacked).astype(int) - np.array(clean))
        assert change.max() == 4
        assert (change == 4).mean() > 0.2
    assert all(weight.grad is None for weight in model.parameters())
    assert len(batch["chosen"]) == len(batch["rejected"]) == 4


def test_the_collator_refuses_to_run_in_a_worker(saved):
    loader = DataLoader(pictures(), 2, collate_fn=DataCollatorForAdPO(*stock(saved("llava"))), num_workers=1)
    with pytest.raises(RuntimeError, match="stale"):
        next(iter(loader))


def test_the_attack_meets_the_current_weights(saved, tmp_path, monkeypatch):
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 3}
    trainer = trainer_for(saved("llava"), tmp_path, pictures(8), dataloader_num_workers=2, **sizes)
    watched, at_attack, at_step = trainer.vlm.tower.embeddings.patch_embedding.weight, [], []

    def spy(objective, *args, pgd=attack_module.pgd, **kwargs):
        at_attack.append(trainer.vlm.tower.embeddings.patch_embedding.weight.sum().item())
        accumulated = None if watched.grad is None else watched.grad.clone()
        found = pgd(objective, *args, **kwargs)
        assert watched.grad is None if accumulated is None else torch.equal(watched.grad, accumulated)
        return found

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            at_step.extend([watched.sum().item()] * 2)

    monkeypatch.setattr(attack_module, "pgd", spy)
    trainer.add_callback(Watch)
    trainer.train()
    assert at_attack == at_step
    assert len(set(at_attack)) == 3


@pytest.mark.parametrize("chosen_from", ["reference", "policy"])
def test_who_writes_the_chosen_answer(saved, chosen_from):
    folders = {"policy": saved("llava", tower_seed=1), "reference": saved("llava")}
    collator = DataCollatorForAdPO(
        *stock(folders["policy"]),
        stock(folders["reference"])[0],
        chosen_from=chosen_from,
        prompt=PROMPT,
        max_completion_length=6,
    )
    batch = collator(list(pictures()))
    answers = {
        name: load_vlm(folder).answer([to_picture(image) for image in tiny.images(4)], [PROMPT] * 4, 6)
        for name, folder in folders.items()
    }
    assert answers["policy"] != answers["reference"]
    assert batch["chosen"] == answers[chosen_from]
    attacked = [to_picture(image) for image in batch["adversarial_images"]]
    assert batch["rejected"] == load_vlm(folders["policy"]).answer(attacked, [PROMPT] * 4, 6)


def test_rows_bring_what_they_have(saved):
    first, second = given_pairs().select([0, 1])
    rows = [
        {"image": first["image"], "chosen": [{"role": "assistant", "content": "a cat"}], "prompt": "what ?"},
        {**second, "chosen": None},
    ]
    batch = DataCollatorForAdPO(*stock(saved("llava")), prompt=PROMPT, attack_steps=1)(rows)
    assert batch["prompt"] == ["what ?", PROMPT]
    assert (batch["chosen"][0], batch["rejected"][1]) == ("a cat", second["rejected"])
    assert batch["adversarial_images"][1].tobytes() == second["adversarial_image"].tobytes()
    assert batch["adversarial_images"][0].tobytes() != first["image"].tobytes()


def test_a_given_collator_shares_its_settings(saved, tmp_path):
    model, processor = stock(saved("llava"))
    collator = DataCollatorForAdPO(model, processor, epsilon=8 / 255)
    trainer = trainer_for(model, tmp_path, extra={"data_collator": collator})
    trainer.train()
    assert (trainer.args.epsilon, collator.settings.attack_steps) == (8 / 255, 2)
    with pytest.raises(ValueError, match="`epsilon` is"):
        trainer_for(model, tmp_path, extra={"data_collator": collator}, epsilon=2 / 255)


def test_epsilon_warms_up_in_whole_levels(saved, tmp_path):
    trainer = trainer_for(saved("llava"), tmp_path, max_steps=6, epsilon_warmup_steps=4, attack_steps=1)
    pair, budgets = trainer.data_collator.pair, []
    trainer.data_collator.pair = lambda rows, search, *rest: (
        budgets.append(round(255 * search.epsilon)) or pair(rows, search, *rest)
    )
    trainer.train()
    assert budgets == [1, 2, 3, 4, 4, 4]


def test_what_a_user_watches(saved, tmp_path, capsys):
    dataset = pictures().add_column("prompt", ["[bold]what[/nope] \x1b[2J ?"] * 4)
    trainer = trainer_for(saved("llava"), tmp_path, dataset, log_completions=True)
    trainer.train()
    names = ["loss/preference", "loss/adversarial", "loss/feature", "attack/changed", "drift/clean", "rewards/margins"]
    assert all(len(logged(trainer, name)) == 2 for name in names)
    assert all(min(logged(trainer, f"time/{phase}")) > 0 for phase in ("attack", "generation", "scoring"))
    assert logged(trainer, "drift/clean")[0] == pytest.approx(0, abs=1e-5)
    assert logged(trainer, "drift/clean")[1] > 1e-3
    shown = capsys.readouterr().out
    assert "[bold]what[/nope]" in shown
    assert "\x1b[2J" not in shown
    samples = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    assert [sample["step"] for sample in samples] == [1, 2]  # one pair in each batch of four


def test_evaluate_shows_a_collapse(saved, tmp_path):
    trainer = trainer_for(
        saved("llava"), tmp_path, epsilon=32 / 255, max_completion_length=8, extra={"eval_dataset": pictures(10)}
    )
    healthy = trainer.evaluate()
    assert healthy["eval_clean_agreement"] == healthy["eval_clean_overlap"] == 1
    assert healthy["eval_attacked_agreement"] < 1
    trainer.vlm.tower.embeddings.patch_embedding.weight.data.zero_()
    collapsed = trainer.evaluate({"held": pictures(10)})
    assert collapsed["eval_held_attacked_agreement"] == collapsed["eval_held_clean_agreement"]
    assert collapsed["eval_held_clean_agreement"] < 0.5
    assert collapsed["eval_held_agreement"] < healthy["eval_agreement"]


@pytest.mark.parametrize("source", ["load_images", "load_images stream", "dataset", "stream"])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_unreadable_files_are_named_counted_and_skipped(saved, tmp_path, photos, caplog, source, batch_size):
    (photos / "0.png").write_bytes((photos / "0.png").read_bytes()[:200])
    (photos / "00.jpg").write_text("not a picture")
    dataset = Dataset.from_dict({"image": sorted(map(str, photos.iterdir()))}).cast_column("image", Image())
    dataset = {
        "load_images": load_images(photos),
        "load_images stream": load_images(photos, streaming=True).shuffle(0),
        "dataset": dataset,
        "stream": dataset.to_iterable_dataset(),
    }[source]
    with caplog.at_level(logging.WARNING):
        trainer = trainer_for(
            saved("llava"),
            tmp_path / "out",
            dataset,
            per_device_train_batch_size=batch_size,
            max_steps=-(-7 // batch_size),
        )
        trainer.train()
    assert logged(trainer, "skipped_images")[-1] == 2
    assert "0.png" in caplog.text
    assert "00.jpg" in caplog.text
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    assert trainer.evaluate(dataset)["eval_skipped_images"] == 2


def test_nothing_accumulates_over_steps(saved, tmp_path):
    counts = []

    class Count(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step in (4, 24):
                gc.collect()
                hooks = sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules())
                counts.append((hooks, sum(type(thing) is torch.Tensor for thing in gc.get_objects())))

    trainer_for(
        saved("llava"), tmp_path, max_steps=24, activation_checkpointing=True, extra={"callbacks": [Count]}
    ).train()
    assert counts[1][0] == counts[0][0]
    assert counts[1][1] <= counts[0][1]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_attack_recomputes_the_language_model_only_with_checkpointing(saved, tmp_path, checkpointing):
    trainer = trainer_for(saved("llava"), tmp_path, activation_checkpointing=checkpointing, max_steps=1)
    trainer.train()
    passes = []
    trainer.model.get_decoder().layers[0].input_layernorm.register_forward_hook(lambda *_: passes.append(1))
    trainer.data_collator([{"image": tiny.images(1)[0], "chosen": "a cat", "rejected": "a dog"}])
    assert len(passes) == trainer.args.attack_steps * (1 + checkpointing)


@pytest.mark.parametrize(
    ("weights", "rate"), [(10**5, 5e-5), (22 * 10**6, 4.5e-5), (86 * 10**6, 1.2e-5), (10**9, 1e-5)]
)
def test_the_default_rate_falls_with_the_towers_size(tmp_path, weights, rate):
    default, given = config(tmp_path, learning_rate=None), config(tmp_path, learning_rate=3e-4)
    for args in (default, given):
        args.suit_the_tower(weights)
    assert (default.learning_rate, given.learning_rate) == (rate, 3e-4)


def test_checkpointing_changes_nothing(saved, tmp_path):
    trainers = [trainer_for(saved("llava"), tmp_path, activation_checkpointing=on) for on in (False, True)]
    for trainer in trainers:
        trainer.train()
    assert trainers[1].model.is_activation_checkpointing
    torch.testing.assert_close(*(weights(trainer.model) for trainer in trainers))


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen3_vl", "gemma3"])
def test_a_bfloat16_model_trains_float32_weights(saved, tmp_path, family, bf16):
    folder = saved(family, dtype=torch.bfloat16)
    trainer = trainer_for(folder, tmp_path, learning_rate=1e-5, bf16=bf16, model_init_kwargs={"dtype": "bfloat16"})
    before = weights(trainer.model)
    trainer.train()
    trainer.save_model()
    assert trainer.model.lm_head.weight.dtype == torch.bfloat16
    name, trained = max(
        ((name, weight) for name, weight in trainer.model.named_parameters() if weight.requires_grad),
        key=lambda item: item[1].numel(),
    )
    assert trained.dtype == torch.float32
    assert (trained != before[name]).float().mean() > 0.95
    assert {weight.dtype for weight in stock(tmp_path)[0].parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_language_model_is_left_alone(saved, tmp_path, bits, lora):
    quantization = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    extra = {"quantization_config": quantization, "peft_config": lora}
    trainer = trainer_for(saved("llava", width=64), tmp_path, given_pairs(), bf16=True, feature_weight=0, extra=extra)
    assert trainer.vlm.model.model.language_model.layers[0].mlp.up_proj.weight.dtype in (torch.uint8, torch.int8)
    before = weights(trainer.model)
    trainer.train()
    moved = changed(before, weights(trainer.model))
    assert moved
    assert all("vision_tower" in name and ("lora_" in name) == bool(lora) for name in moved)
    assert all(before[name].dtype == torch.float32 for name in moved)
    trainer.save_model()
    assert len(load_vlm(str(tmp_path)).answer([to_picture(tiny.images(1)[0])], [PROMPT], 2)) == 1


def test_a_quantised_tower_is_refused(saved, tmp_path):
    model, _ = stock(saved("llava", width=64), quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    with pytest.raises(ValueError, match="tower is quantised"):
        trainer_for(model, tmp_path)


def test_lora_stays_on_the_used_tower_and_merges_exactly(saved, tmp_path):
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    trainer = trainer_for(saved("llava"), tmp_path, max_steps=3, learning_rate=1e-2, extra={"peft_config": lora})
    trainer.train()
    trainer.save_model()
    adapted = [name for name, _ in trainer.model.named_parameters() if "lora_A" in name]
    assert len(adapted) == 4
    assert all("vision_tower" in name for name in adapted)
    assert trainer.ref_model is None
    assert logged(trainer, "rewards/chosen")[0] == pytest.approx(0, abs=1e-5)
    assert logged(trainer, "drift/clean")[-1] > 1e-3

    (original, processor), (merged, _) = stock(saved("llava")), stock(tmp_path)
    inputs = processor(text="<image> what ?", images=tiny.images(1), return_tensors="pt")
    before = original(**inputs).logits
    with_adapter = PeftModel.from_pretrained(original, tmp_path / "adapter")(**inputs).logits
    assert not torch.allclose(before, with_adapter, atol=1e-2)
    torch.testing.assert_close(merged(**inputs).logits, with_adapter, atol=1e-4, rtol=0)


def test_an_adapter_on_the_language_model_is_refused(saved, tmp_path):
    model = get_peft_model(stock(saved("llava"))[0], LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="outside the vision tower"):
        trainer_for(model, tmp_path)


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (Dataset.from_dict({"image": []}), "empty"),
        (Dataset.from_dict({"text": ["a"]}), "needs `image`"),
        (Dataset.from_dict({"image": ["gone.png"]}), "gone.png"),
        (Dataset.from_dict({"images": [tiny.images(2)]}), "one image"),
    ],
)
def test_bad_data_is_refused_before_the_model_loads(tmp_path, dataset, cause):
    with pytest.raises(ValueError, match=cause):
        AdPOTrainer("/no/such/model", args=config(tmp_path), train_dataset=dataset)


def test_blip_is_refused_with_the_reason(saved, tmp_path):
    with pytest.raises(ValueError, match="training them is not supported"):
        trainer_for(saved("blip2_opt"), tmp_path)


def test_an_implicit_prompt_is_used(saved):
    turns = [{"role": "user", "content": "a dog ?"}, {"role": "assistant", "content": "no"}]
    batch = DataCollatorForAdPO(*stock(saved("llava")), attack_steps=1)([{"image": tiny.images(1)[0], "chosen": turns}])
    assert (batch["prompt"], batch["chosen"]) == ([turns[:1]], ["no"])


@pytest.mark.parametrize(
    ("given", "setting", "tiled"), [(False, None, False), (False, True, True), (True, None, True), (True, False, False)]
)
def test_when_training_uses_tiles(saved, tmp_path, given, setting, tiled):
    extra = {"processing_class": stock(saved("idefics3"))[1] if given else None}
    trainer = trainer_for(saved("idefics3"), tmp_path, extra=extra, do_image_splitting=setting)
    assert trainer.processing_class.image_processor.do_image_splitting == tiled
    trainer.train()
    trainer.save_model()
    assert stock(tmp_path)[1].image_processor.do_image_splitting
