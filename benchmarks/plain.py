"""AdPO as published, in plain PyTorch and stock transformers: the baseline for speed. It uses nothing of trl_adpo's.

    python benchmarks/plain.py --model MODEL --data train.parquet --output_dir plain --steps 200

PGD-10 with steps of 1/255, two `generate` calls and a full reference model. The chosen answer comes from the
reference, because the published choice collapses. It handles LLaVAs, one prompt, and square photos of one size.
"""

import argparse
import copy
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import torch
from datasets import Dataset
from torch.nn.functional import interpolate, logsigmoid
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoModelForImageTextToText, AutoProcessor, get_linear_schedule_with_warmup

PROMPT = "What is the content of the image?"
EPSILON, ATTACK_STEPS, STEP_SIZE = 4 / 255, 10, 1 / 255
BETA, LM_WEIGHT = 0.1, 1.0


class PlainAdPO:
    def __init__(self, model, processor, learning_rate, max_new_tokens, bf16):
        self.model, self.processor = model.eval().requires_grad_(False), processor
        self.reference = copy.deepcopy(model)
        self.max_new_tokens, self.bf16 = max_new_tokens, bf16
        self.weights = list(model.model.vision_tower.float().requires_grad_(True).parameters())
        self.optimizer = torch.optim.AdamW(self.weights, learning_rate, weight_decay=1e-4, fused=True)
        self.seconds = defaultdict(float)

        self.side = processor.image_processor.crop_size["height"]
        content = [{"type": "image", "image": torch.zeros(3, self.side, self.side)}, {"type": "text", "text": PROMPT}]
        self.prompt = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )["input_ids"].to(model.device)

    def step(self, clean):
        """`clean` is a batch of photos in [0, 1]."""
        clean = clean.to(self.model.device)
        with self.timed("attack"):
            attacked = self.attack(clean)
        with self.timed("generation"):
            chosen, rejected = self.generate(self.reference, clean), self.generate(self.model, attacked)
        with self.timed("scoring"):
            loss = self.loss(clean, attacked, chosen, rejected)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def attack(self, clean):
        with torch.no_grad():
            target = self.features(self.reference, clean)
        attacked = (clean + torch.empty_like(clean).uniform_(-EPSILON, EPSILON)).clamp(0, 1)
        for _ in range(ATTACK_STEPS):
            distance = (self.features(self.model, attacked.requires_grad_()) - target).square().sum()
            (gradient,) = torch.autograd.grad(distance, attacked)
            attacked = (attacked.detach() + STEP_SIZE * gradient.sign()).clamp(clean - EPSILON, clean + EPSILON)
            attacked = attacked.clamp(0, 1)
        return attacked

    @torch.no_grad()
    def generate(self, model, images):
        prompts = self.prompt.expand(len(images), -1)
        inputs = {"attention_mask": torch.ones_like(prompts), "pixel_values": self.pixels(images)}
        with self.autocast():
            output = model.generate(input_ids=prompts, **inputs, max_new_tokens=self.max_new_tokens, do_sample=False)
        return output[:, prompts.shape[1] :]

    def loss(self, clean, attacked, chosen, rejected):
        with torch.no_grad():
            baseline = self.log_prob(self.reference, clean, chosen) - self.log_prob(self.reference, attacked, rejected)
        margin = self.log_prob(self.model, clean, chosen) - self.log_prob(self.model, attacked, rejected) - baseline
        return (-logsigmoid(BETA * margin) - LM_WEIGHT * self.log_prob(self.model, attacked, chosen)).mean()

    def log_prob(self, model, images, answers):
        ids = torch.cat([self.prompt.expand(len(images), -1), answers], 1)
        pixels = self.pixels(images)
        with self.autocast():
            logits = model(input_ids=ids, pixel_values=pixels, use_cache=False).logits
        log_probs = logits[:, self.prompt.shape[1] - 1 : -1].float().log_softmax(-1).gather(-1, answers[..., None])
        ends = (answers == self.processor.tokenizer.eos_token_id).long()
        return (log_probs[..., 0] * (ends.cumsum(1) - ends == 0)).sum(1)

    def features(self, model, images):
        pixels = self.pixels(images)
        with self.autocast():
            return torch.stack(model.get_image_features(pixels).pooler_output).float()

    def pixels(self, images):
        resized = interpolate(images, self.side, mode="bicubic", antialias=True).clamp(0, 1)
        return normalize(resized, self.processor.image_processor.image_mean, self.processor.image_processor.image_std)

    def autocast(self):
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.bf16)

    @contextmanager
    def timed(self, phase):
        synchronize = torch.get_device_module(self.model.device).synchronize
        synchronize()
        started = time.perf_counter()
        yield
        synchronize()
        self.seconds[phase] += time.perf_counter() - started


def batches(dataset, size, seed):
    while True:
        for rows in dataset.shuffle(seed).iter(size, drop_last_batch=True):
            yield torch.stack([to_tensor(image.convert("RGB")) for image in rows["image"]])
        seed += 1


def load(name, learning_rate, max_new_tokens, bf16):
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    return PlainAdPO(model, AutoProcessor.from_pretrained(name), learning_rate, max_new_tokens, bf16)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True, help="A Parquet file with an `image` column.")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    parser.add_argument("--max_new_tokens", type=int, default=32)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    options.output_dir.mkdir(parents=True)
    torch.manual_seed(options.seed)
    plain = load(options.model, options.learning_rate, options.max_new_tokens, options.bf16)
    schedule = get_linear_schedule_with_warmup(plain.optimizer, options.steps // 20, options.steps)
    for images in islice(batches(Dataset.from_parquet(options.data), options.batch_size, options.seed), options.steps):
        plain.step(images)
        schedule.step()
    plain.model.save_pretrained(options.output_dir)
    plain.processor.save_pretrained(options.output_dir)


if __name__ == "__main__":
    main()
