"""Files of tensors. A pickle is read as plain tensors only, so it can run no code."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{path} is not a file of plain tensors: {str(error).partition(chr(10))[0]}") from error
    return state.get("state_dict", state)


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """A pickle may hold tied weights as one storage, which safetensors cannot."""
    seen, separate = set(), {}
    for key, weight in tensors.items():
        separate[key] = weight.clone() if weight.data_ptr() in seen else weight.contiguous()
        seen.add(weight.data_ptr())
    save_file(separate, path, {"format": "pt"})
