"""A model's own image preprocessing, with a gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import BaseImageProcessor

from ..images import UnusableRowError
from .devices import sent

ImageInputs = dict[str, Tensor]
_MOST_ENLARGED = 2**24  # pixels. At a short side of 336, that is an image 148 times as long as it is wide.


class Preprocessor:
    """Turns pictures into the model's image inputs.

    The values always come from the stock 8-bit path on the CPU, since other devices resize in other ways, and the
    float path neither rounds nor clips. Float pictures, which must hold whole levels, borrow the float path's gradient.
    An 8-bit picture's inputs are kept for as long as it lives, so it is resized once.
    """

    def __init__(self, image_processor: BaseImageProcessor, nested: bool = False, **kwargs: object) -> None:
        if getattr(image_processor, "backend", None) != "torchvision":
            raise ValueError(
                f"{type(image_processor).__name__} has no gradient. Load the processor with `backend='torchvision'`."
            )
        self.image_processor = image_processor
        self.nested = nested
        self.kwargs = {**kwargs, "return_tensors": "pt", "input_data_format": "channels_first"}
        self.kwargs.pop("data_format", None)
        # On one tile, Idefics3 enlarges to 2048 px and shrinks back. The gradient can skip that costly detour.
        single_tile = getattr(image_processor, "do_image_splitting", None) is False
        self.gradient_kwargs = {**self.kwargs, **({"do_resize": False} if single_tile else {})}
        self._known = WeakTensorKeyDictionary()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_known"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _known=WeakTensorKeyDictionary())

    def __call__(self, pictures: Sequence[Tensor], device: torch.device) -> ImageInputs:
        with torch.autocast(device.type, enabled=False):
            if not pictures[0].is_floating_point():
                inputs = _batched([self.inputs_of(picture) for picture in pictures])
                return {key: sent(value, device) for key, value in inputs.items()}
            inputs = {key: sent(value, device) for key, value in self.run(to_host(pictures)).items()}
            if torch.is_grad_enabled() and pictures[0].requires_grad:
                smooth = self.run(pictures, self.gradient_kwargs)["pixel_values"].to(device)
                inputs["pixel_values"] = inputs["pixel_values"] + (smooth - smooth.detach())
        return inputs

    def inputs_of(self, picture: Tensor) -> ImageInputs:
        """Those of one 8-bit picture, on the CPU."""
        version, inputs = self._known.get(picture, (None, None))
        if version != _version(picture):
            self.remember(picture, inputs := self.run([picture.cpu()]))
        return inputs

    def remember(self, picture: Tensor, inputs: ImageInputs) -> None:
        """Take inputs that another process has made."""
        self._known[picture] = _version(picture), inputs

    def resized(self, picture: Tensor) -> Tensor | None:
        """The picture as the tower gets it, in 8 bits. `None` if that is not one picture that would stay as it is."""
        values = self.levels(picture)
        if values.ndim != 4 or values.shape[:2] != (1, 3):
            return None
        resized = values[0].byte()
        return resized if torch.equal(self.levels(resized), values) else None

    def levels(self, picture: Tensor) -> Tensor:
        """The pixel values before they are scaled."""
        return self.run([picture], {**self.kwargs, "do_rescale": False, "do_normalize": False})["pixel_values"]

    def run(self, pictures: Sequence[Tensor], kwargs: dict[str, object] | None = None) -> ImageInputs:
        for picture in pictures:
            require_not_too_thin(self.image_processor, picture)
        images = [[picture] for picture in pictures] if self.nested else list(pictures)
        inputs = self.image_processor(images, **(kwargs or self.kwargs))
        return {key: value for key, value in inputs.items() if isinstance(value, Tensor)}


def require_not_too_thin(image_processor: BaseImageProcessor, picture: Tensor) -> None:
    """Scaling a thin image by its short side, or padding it to a square, would fill the memory."""
    short, long = sorted(picture.shape[1:])
    size = getattr(image_processor, "size", None) or {}
    scaled = size.get("shortest_edge", 0) ** 2 * long / short if size.get("shortest_edge") else 0
    if size.get("longest_edge") or hasattr(image_processor, "image_grid_pinpoints"):
        scaled = 0
    pads = getattr(image_processor, "do_pad", False) and hasattr(image_processor, "pad_to_square")
    if max(scaled, long**2 if pads else 0) > max(_MOST_ENLARGED, 4 * short * long):
        raise UnusableRowError(f"it is too thin for this model, at {picture.shape[2]}x{picture.shape[1]}; crop it")


def to_host(pictures: Sequence[Tensor]) -> list[Tensor]:
    """In 8 bits on the CPU, with one copy from the device for all."""
    return to_device([picture.detach().byte() for picture in pictures], torch.device("cpu"))


def to_device(pictures: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """With one copy to the device for all."""
    parts = sent(torch.cat([each.flatten() for each in pictures]), device).split([each.numel() for each in pictures])
    return [part.view(picture.shape) for part, picture in zip(parts, pictures, strict=True)]


def by_picture(rows: Tensor, inputs: Sequence[dict[str, Tensor]]) -> tuple[Tensor, ...]:
    """Split a tower's tiles or tokens. In every family, a picture's share of them is its share of the pixel values."""
    sizes = [int(row["pixel_count"]) for row in inputs]
    return rows.split([len(rows) * size // sum(sizes) for size in sizes])


def _version(picture: Tensor) -> int:
    """It rises with each change in place."""
    return 0 if picture.is_inference() else picture._version


def _batched(each: Sequence[ImageInputs]) -> ImageInputs:
    """As the processors batch them: pictures with fewer tiles are padded with zeros."""
    batch = {}
    for key in each[0]:
        parts = [inputs[key] for inputs in each]
        largest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
        missing = ([most - size for most, size in zip(largest, part.shape[1:], strict=True)] for part in parts)
        pads = ([side for size in reversed(sizes) for side in (0, size)] for sizes in missing)
        batch[key] = torch.cat([torch.nn.functional.pad(*pair) for pair in zip(parts, pads, strict=True)])
    return batch
