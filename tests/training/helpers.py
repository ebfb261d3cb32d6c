import copy

import numpy as np
import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests import tiny
from trl_adpo import AdPOConfig, AdPOTrainer

PROMPT = "what is this ?"
CHOSEN = ["a cat sits . the grass is red", "a dog", "the bird runs . a cat", "a red cat on grass"]
REJECTED = ["a cat sits . a blue dog", "the blue bird sits on a cat", "the dog runs . a cat", "no"]
PAPER = {
    "chosen_from": "policy",
    "mask_ties": False,
    "feature_weight": 0.0,
    "attack_objective": "features",
    "pair_every": 1,
}
PLAIN_SGD = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0.0, "learning_rate": 2e-3}


def config(output_dir, **settings):
    defaults = {
        "prompt": PROMPT,
        "attack_steps": 2,
        "max_completion_length": 4,
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "warmup_steps": 0,
        "epsilon_warmup_steps": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "log_completions": False,
        "check_photos": 0,
        "bf16": False,
        "filter_levels": 0,
        "clean_floor": 0,
    }
    return AdPOConfig(str(output_dir), **(defaults | settings))


def pictures(count=4):
    return Dataset.from_dict({"image": tiny.images(count)})


def given_pairs(rejected=REJECTED):
    images, generator = tiny.images(4), np.random.default_rng(1)
    moved = [np.array(image) + generator.integers(-8, 9, np.array(image).shape) for image in images]
    attacked = [Image.fromarray(array.clip(0, 255).astype(np.uint8)) for array in moved]
    return Dataset.from_dict({"image": images, "adversarial_image": attacked, "chosen": CHOSEN, "rejected": rejected})


def trainer_for(model, output_dir, dataset=None, *, extra=None, **settings):
    dataset = pictures() if dataset is None else dataset
    return AdPOTrainer(model, args=config(output_dir, **settings), train_dataset=dataset, **(extra or {}))


def weights(model):
    return copy.deepcopy(dict(model.state_dict()))


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def logged(trainer, name):
    return [log[name] for log in trainer.state.log_history if name in log]


def stock(folder, **kwargs):
    return AutoModelForImageTextToText.from_pretrained(folder, **kwargs), AutoProcessor.from_pretrained(folder)


def token_log_probs(model, processor, image, answer):
    """One row through stock transformers, with no help from the package."""
    prompt = f"<s>USER : <image> {PROMPT} ASSISTANT :"
    ids = answer if isinstance(answer, list) else processor.tokenizer(answer + "</s>")["input_ids"]
    inputs = processor(text=prompt, images=image, return_tensors="pt")
    sequence = torch.cat([inputs["input_ids"], torch.tensor([ids])], 1)
    logits = model(input_ids=sequence, pixel_values=inputs["pixel_values"]).logits[0, -len(ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(ids)), ids]
