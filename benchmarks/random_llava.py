"""A LLaVA checkpoint of random weights, written a tensor at a time from a model on the meta device."""

import json
import math

import torch
from safetensors.torch import save_file

from trl_adpo.demo.pocket import word_processor


def write_random_checkpoint(model, folder):
    places = {}
    for number, (name, shape) in enumerate(model.named_parameters()):
        weight = torch.empty(shape.shape, dtype=torch.bfloat16)
        if weight.ndim == 1:
            weight.fill_("norm" in name and name.endswith("weight"))
        else:
            weight.uniform_(-1, 1).div_(math.sqrt(weight[0].numel()))
        places[name] = f"model-{number}.safetensors"
        save_file({name: weight}, folder / places[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    model.config.save_pretrained(folder)
    vision = model.config.vision_config
    words = [f"w{number}" for number in range(model.config.text_config.vocab_size - 32)]
    word_processor(words, vision.patch_size, vision.image_size).save_pretrained(folder)
