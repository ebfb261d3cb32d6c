"""An attack step's time against the bare forward and input-backward pass of what it attacks.

    python benchmarks/attack_step.py --model HuggingFaceTB/SmolVLM-256M-Instruct --images photos/ --attack cosine output

The bare pass is stock transformers on ready-made `pixel_values`. The step also preprocesses, rounds and projects.
"""

import argparse
import statistics
import time
from itertools import pairwise

import torch

from trl_adpo.attacks import Attack
from trl_adpo.evaluation.attacker import Attacker, load_target
from trl_adpo.evaluation.config import AttackSettings
from trl_adpo.evaluation.results.store import process_state
from trl_adpo.evaluation.sampling import read_samples
from trl_adpo.evaluation.tasks.captions import Captions
from trl_adpo.images import to_image


def now():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def bare_pass(target, name, pictures, answers):
    images = [to_image(picture) for picture in pictures]
    if not hasattr(target, "processor"):
        inputs, forward = target.preprocess.image_processor(images, return_tensors="pt"), target.tower
    else:
        content = [[{"type": "image", "image": image}, {"type": "text", "text": Captions.prompt}] for image in images]
        inputs = target.processor.apply_chat_template(
            [[{"role": "user", "content": parts}] for parts in content],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        if name == "output":
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(answer) for answer in answers], batch_first=True)
            inputs = {**inputs, "input_ids": torch.cat([inputs["input_ids"], ids], 1), "attention_mask": None}
            inputs |= {"logits_to_keep": ids.shape[1], "use_cache": False}
            forward = target.model
        else:
            inputs = {key: value for key, value in inputs.items() if key.startswith(("pixel", "image"))}
            forward = target.model.get_image_features
    inputs = {key: value.to(target.device) if torch.is_tensor(value) else value for key, value in inputs.items()}

    def run():
        pixels = inputs["pixel_values"].detach().requires_grad_()
        output = forward(**{**inputs, "pixel_values": pixels})
        layer = getattr(target.model.config, "vision_feature_layer", None)
        states = output[0] if name == "output" or layer is None else output.hidden_states[layer]
        torch.autograd.grad(states.square().sum(), pixels)

    return run


def measure(attacker, name, pictures, steps):
    """A bare pass runs between each two steps, so that both meet the same machine load."""
    vlm, prompts = attacker.vlm, [Captions.prompt] * len(pictures)
    answers = vlm.generate(vlm.view(pictures, prompts), 16) if vlm else []
    attack = attacker.resolve(Attack(name, steps + 1), has_captions=True)
    objective = attack.objective(
        attacker.model, pictures, prompts, answers, ["a photo"] * len(pictures), attacker.paired
    )
    bare, marks = bare_pass(attacker.model, name, pictures, answers), []

    def interleaved(attacked, rows):
        started = now()
        with torch.enable_grad():
            bare()
        marks.append((started, now()))
        return objective(attacked, rows)

    attack.run(interleaved, pictures, 8 / 255)
    times = [(middle - start, end - middle) for (start, middle), (end, _) in pairwise(marks[1:])]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--images", required=True)
    parser.add_argument("--attack", nargs="+", default=["vt"])
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    target = load_target(options.model, process_state().device, AttackSettings(do_image_splitting=False))
    pictures = [sample.picture().to(target.device) for sample in read_samples(options.images)[1][: options.batch_size]]
    for name in options.attack:
        bare, step = measure(Attacker(target), name, pictures, options.steps)
        print(f"{name:<12} bare {bare:.3f} s   step {step:.3f} s   ratio {step / bare:.3f}", flush=True)


if __name__ == "__main__":
    main()
