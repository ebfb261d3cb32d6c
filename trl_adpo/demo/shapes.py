"""Small pictures of coloured shapes, drawn from a seed."""

import random

from PIL import Image, ImageDraw

SHAPES = ("circle", "square", "triangle", "cross")
SIDE = 32
_OVERSAMPLING = 4


def draw_shapes(count: int, seed: int) -> tuple[list[Image.Image], list[str]]:
    """Pictures and their class names, each class in turn."""
    chance = random.Random(seed)
    names = [SHAPES[index % len(SHAPES)] for index in range(count)]
    return [_draw(name, chance) for name in names], names


def _draw(name: str, chance: random.Random) -> Image.Image:
    dark, light = (tuple(chance.randint(*span) for _ in range(3)) for span in ((10, 100), (150, 245)))
    background, colour = (dark, light) if chance.random() < 0.5 else (light, dark)
    side = SIDE * _OVERSAMPLING
    radius = chance.uniform(0.26, 0.38) * side
    x, y = (chance.uniform(radius + 4, side - radius - 4) for _ in range(2))
    image = Image.new("RGB", (side, side), background)
    pen = ImageDraw.Draw(image)
    if name == "circle":
        pen.circle((x, y), radius, fill=colour)
    elif name == "cross":
        pen.line((x - radius, y, x + radius, y), fill=colour, width=round(radius * 0.6))
        pen.line((x, y - radius, x, y + radius), fill=colour, width=round(radius * 0.6))
    else:
        corners = 4 if name == "square" else 3
        pen.regular_polygon((x, y, radius * 1.1), corners, rotation=chance.uniform(-10, 10), fill=colour)
    return image.resize((SIDE, SIDE), Image.Resampling.BOX)
