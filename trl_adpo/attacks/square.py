"""The Square attack (Andriushchenko et al., 2020), a random search that needs no gradient."""

import math
import random
from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from .budget import Budget
from .searches import AttackResult, BrokenCheck, Objective, SearchState, noise

_FIRST_SHARE = 0.8  # of the picture's area, as in AutoAttack
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # the queries after which that share halves
_TRIES = 8


def square(
    objective: Objective,
    pictures: Sequence[Tensor],
    epsilon: float,
    queries: int,
    *,
    seeds: Sequence[int] | None = None,
    is_broken: BrokenCheck | None = None,
) -> AttackResult:
    """Start from vertical stripes, then repaint one square a query, and keep it if the objective rises."""
    budget = Budget(pictures, epsilon)
    if not budget.radius:
        return noise(pictures, 0)
    chances = [random.Random(None if seeds is None else seeds[row]) for row in range(len(pictures))]
    stripes = [
        picture + budget.radius * _signs(chance, 3 * picture.shape[2]).view(3, 1, -1).to(picture.device)
        for picture, chance in zip(pictures, chances, strict=True)
    ]
    points = budget.start(stripes, None)
    search = SearchState(objective, budget, points, is_broken)
    search.measure(points, with_gradient=False)
    for query in range(queries):
        if not search.rows:
            break
        share = _FIRST_SHARE / 2 ** bisect_left(_HALVINGS, query)
        points = search.best.clone()
        for row in search.rows:
            canvas = points[row, : pictures[row].numel()].view(pictures[row].shape)
            _repaint(canvas, pictures[row], budget.radius, share, chances[row])
        search.measure(budget.project(points), with_gradient=False, check_all=False)
    return search.result()


def _signs(chance: random.Random, count: int) -> Tensor:
    return torch.tensor(chance.choices((-1.0, 1.0), k=count))


def _repaint(canvas: Tensor, clean: Tensor, radius: int, share: float, chance: random.Random) -> None:
    _, height, width = clean.shape
    side = min(max(round(math.sqrt(share * height * width)), 1), height, width)
    top, left = chance.randint(0, height - side), chance.randint(0, width - side)
    window = (slice(None), slice(top, top + side), slice(left, left + side))
    for _ in range(_TRIES):  # the same colours again would waste a query
        painted = (clean[window] + radius * _signs(chance, 3).view(3, 1, 1).to(clean.device)).clamp(0, 255)
        if not torch.equal(painted, canvas[window]):
            break
    canvas[window] = painted
