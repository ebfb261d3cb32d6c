"""PGD and APGD. Each maximises an objective within the budget, for every picture of a batch on its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .budget import Budget, Start, check_epsilon

# Both take float pictures of whole levels, and their places in the original batch. Both give one value a picture.
Objective = Callable[[list[Tensor], list[int]], Tensor]
BrokenCheck = Callable[[list[Tensor], list[int]], Sequence[bool]]

_MOMENTUM = 0.25
_RISING_SHARE = 0.75
_FIRST_CHECK = 5


@dataclass(frozen=True)
class Found:
    pictures: list[Tensor]  # uint8, on the CPU
    values: Tensor  # the objective at the best point that was measured
    faulty: Tensor  # the gradient was not finite at some step, or was zero at every step


class _Search:
    """What PGD and APGD share: measuring, each picture's best point, and who is still in the batch."""

    def __init__(self, objective: Objective, budget: Budget, start: Tensor, is_broken: BrokenCheck | None) -> None:
        self.objective, self.budget, self.is_broken = objective, budget, is_broken
        self.rows = list(range(len(start)))
        self.best = start
        self.best_values = torch.full((len(start),), -torch.inf, device=start.device)
        self._moved = torch.zeros(len(start), dtype=torch.bool, device=start.device)
        self._not_finite = torch.zeros_like(self._moved)
        self._stepped = False
        self._next_check = _FIRST_CHECK

    def measure(self, points: Tensor, with_gradient: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values, the gradient's signs and who improved. Pictures that left count as -inf with no signs."""
        pictures = [picture.requires_grad_(with_gradient) for picture in self.budget.pictures(points, self.rows)]
        with torch.set_grad_enabled(with_gradient):
            measured = self.objective(pictures, self.rows)
            # autograd.grad leaves every weight's .grad alone.
            connected = with_gradient and measured.requires_grad
            gradients = torch.autograd.grad(measured.sum(), pictures, materialize_grads=True) if connected else ()
        values = torch.full_like(self.best_values, -torch.inf)
        values[self.rows] = measured.detach().to(values)
        signs = torch.zeros_like(points)
        for row, gradient in zip(self.rows, gradients, strict=False):
            signs[row, : gradient.numel()] = gradient.flatten()
        self._stepped |= with_gradient
        self._not_finite |= ~signs.sum(1).isfinite() | values.isnan()
        signs = signs.nan_to_num_(0).sign_()
        self._moved |= signs.any(1)

        improved = values > self.best_values
        self.best = torch.where(improved[:, None], points, self.best)
        self.best_values = torch.where(improved, values, self.best_values)
        return values, signs, improved

    def drop_broken(self, step: int) -> None:
        """A check costs about a step, so the gap between checks doubles."""
        if self.is_broken is None or step != self._next_check:
            return
        self._next_check *= 2
        broken = self.is_broken(self.budget.pictures(self.best, self.rows), self.rows)
        self.rows = [row for row, done in zip(self.rows, broken, strict=True) if not done]

    def found(self, points: Tensor) -> Found:
        faulty = self._not_finite | (~self._moved & self._stepped)
        return Found(_delivered(self.budget, points), self.best_values.cpu(), faulty.cpu())


def _delivered(budget: Budget, points: Tensor) -> list[Tensor]:
    return [picture.byte().cpu() for picture in budget.pictures(budget.project(points))]


def noise(pictures: Sequence[Tensor], epsilon: float, seeds: Sequence[int] | None = None) -> Found:
    """The control: every value moves by the whole budget, in a random direction."""
    budget = Budget(pictures, epsilon)
    zeros = torch.zeros(len(pictures))
    return Found(_delivered(budget, budget.start("corner", seeds)), zeros, zeros.bool())


def pgd(
    objective: Objective,
    pictures: Sequence[Tensor],
    epsilon: float,
    steps: int,
    step_size: float | None = None,
    *,
    start: Start | Sequence[Tensor] = "uniform",
    seeds: Sequence[int] | None = None,
    is_broken: BrokenCheck | None = None,
    keep_best: bool = True,
) -> Found:
    """Projected sign-gradient ascent. By default the steps add up to 2.5 epsilon, which crosses the whole box.

    `keep_best=False` returns the last point, as Eq. 2 of AdPO does, and saves a forward pass.
    """
    budget = Budget(pictures, epsilon)
    if not budget.radius:
        return noise(pictures, 0)
    stride = 2.5 * budget.radius / max(steps, 1)
    if step_size is not None:
        stride = 255 * check_epsilon(step_size, "The step size", whole_levels=False)
    points = budget.start(start, seeds)
    search = _Search(objective, budget, points, is_broken)
    for step in range(steps):
        _, signs, _ = search.measure(points)
        search.drop_broken(step)
        if not search.rows:
            return search.found(search.best)
        points = budget.project(points + stride * signs)
    if not keep_best:
        return search.found(points)
    search.measure(points, with_gradient=False)
    return search.found(search.best)


def apgd(
    objective: Objective,
    pictures: Sequence[Tensor],
    epsilon: float,
    steps: int,
    step_size: float | None = None,
    *,
    start: Start | Sequence[Tensor] = "uniform",
    seeds: Sequence[int] | None = None,
    is_broken: BrokenCheck | None = None,
) -> Found:
    """Auto-PGD (Croce and Hein, 2020). `step_size` is the first step, two epsilon by default.

    At each checkpoint, a picture that stopped making progress halves its step and returns to its best point.
    """
    budget = Budget(pictures, epsilon)
    if not budget.radius:
        return noise(pictures, 0)
    first = 2 * budget.radius if step_size is None else 255 * check_epsilon(step_size, "The step size", False)
    points = previous = budget.start(start, seeds)
    search = _Search(objective, budget, points, is_broken)
    values, signs, _ = search.measure(points, with_gradient=steps > 0)
    best_signs, best_at_checkpoint = signs, search.best_values
    strides = torch.full_like(values, first)
    rises = torch.zeros_like(values)
    halved = torch.ones_like(values, dtype=torch.bool)
    periods = checkpoints(steps)

    for step in range(1, steps + 1):
        ahead = budget.project(points + strides[:, None] * signs)
        if step > 1:
            ahead = budget.project(torch.lerp(ahead, 2 * points - previous, _MOMENTUM))
        previous, points, before = points, ahead, values
        values, signs, improved = search.measure(points, with_gradient=step < steps)
        best_signs = torch.where(improved[:, None], signs, best_signs)
        rises += values > before

        if step in periods:
            stalled = ~halved & (search.best_values <= best_at_checkpoint)
            halved = (rises < _RISING_SHARE * periods[step]) | stalled
            strides = torch.where(halved, strides / 2, strides)
            points = torch.where(halved[:, None], search.best, points)
            signs = torch.where(halved[:, None], best_signs, signs)
            rises, best_at_checkpoint = torch.zeros_like(rises), search.best_values
        if step < steps:
            search.drop_broken(step)
        if not search.rows:
            break
    return search.found(search.best)


def checkpoints(steps: int) -> dict[int, int]:
    """APGD's checkpoints, each with the steps since the last: 22% of the run, then 3% fewer each time, down to 6%."""
    period, shrink, shortest = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    periods, step = {}, period
    while step < steps:
        periods[step] = period
        period = max(period - shrink, shortest)
        step += period
    return periods
