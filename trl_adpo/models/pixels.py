"""A model's own image preprocessing, with a gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import BaseImageProcessor


class Preprocessor:
    """Turns pictures into the model's image inputs.

    The values always come from the stock 8-bit path, whose resizing rounds and clips where the float path does not.
    Float pictures, which must hold whole levels, borrow the float path's gradient.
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

    def __call__(self, pictures: Sequence[Tensor], device: torch.device) -> dict[str, Tensor]:
        with torch.autocast(device.type, enabled=False):
            inputs = self._run([picture.detach().byte() for picture in pictures], self.kwargs)
            if torch.is_grad_enabled() and pictures[0].requires_grad:
                smooth = self._run(pictures, self.gradient_kwargs)["pixel_values"]
                inputs["pixel_values"] = inputs["pixel_values"] + (smooth - smooth.detach())
        return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in inputs.items()}

    def resized(self, picture: Tensor) -> Tensor | None:
        """The picture as the tower gets it, in 8 bits. `None` if that is not one picture that would stay as it is."""
        plain = {**self.kwargs, "do_rescale": False, "do_normalize": False}
        values = self._run([picture], plain)["pixel_values"]
        if values.ndim != 4 or values.shape[:2] != (1, 3):
            return None
        resized = values[0].byte()
        return resized if torch.equal(self._run([resized], plain)["pixel_values"], values) else None

    def _run(self, pictures: Sequence[Tensor], kwargs: dict[str, object]) -> dict[str, Tensor]:
        images = [[picture] for picture in pictures] if self.nested else list(pictures)
        return dict(self.image_processor(images, **kwargs))


def by_picture(rows: Tensor, inputs: Sequence[dict[str, Tensor]]) -> tuple[Tensor, ...]:
    """Split a tower's tiles or tokens. In every family, a picture's share of them is its share of the pixel values."""
    sizes = [int(row["pixel_count"]) for row in inputs]
    return rows.split([len(rows) * size // sum(sizes) for size in sizes])
