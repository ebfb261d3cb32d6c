"""PGD and APGD. Each maximises an objective within the budget, for every picture of a batch on its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from ..models.pixels import to_host
from .budget import Budget, Start, check_epsilon

# Both take float pictures of whole levels, and their places in the original batch. Both give one value a picture.
# The check is shown each point right after the objective, and a picture that it accepts stops at that point.
Objective = Callable[[list[Tensor], list[int]], Tensor]
BrokenCheck = Callable[[list[Tensor], list[int]], Sequence[bool]]

_MOMENTUM = 0.25
_RISING_SHARE = 0.75


@dataclass(frozen=True)
class AttackResult:
    """What a search found for each picture of a batch."""

    pictures: list[Tensor]  # uint8, on the CPU
    values: Tensor  # the objective at the best point that was measured
    faulty: Tensor  # the gradient was not finite at some step, or was zero at every step


class SearchState:
    """What the searches share: measuring, each picture's best point, and who is still in the batch."""

    def __init__(
        self, objective: Objective, budget: Budget, start: Tensor, is_broken: BrokenCheck | None, draws: int = 1
    ) -> None:
        self.objective, self.budget, self.is_broken, self.draws = objective, budget, is_broken, draws
        self.rows = list(range(len(start)))
        self._places = torch.arange(len(start), device=start.device)  # the same rows, on the device
        self.best = start.clone()
        self.best_values = torch.full((len(start),), -torch.inf, device=start.device)
        self._moved = torch.zeros(len(start), dtype=torch.bool, device=start.device)
        self._not_finite = torch.zeros_like(self._moved)
        self._stepped = False

    def measure(
        self, points: Tensor, with_gradient: bool = True, check_all: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values, the gradient's signs and who improved. Pictures that left count as -inf with no signs.

        Without `check_all`, only the pictures that improved are checked for being broken.
        """
        pictures = [picture.requires_grad_(with_gradient) for picture in self.budget.pictures(points, self.rows)]
        total, signs = points.new_zeros(len(pictures)), torch.zeros_like(points)
        for _ in range(self.draws):
            with torch.set_grad_enabled(with_gradient):
                measured = self.objective(pictures, self.rows)
                # autograd.grad leaves every weight's .grad alone.
                connected = with_gradient and measured.requires_grad
                gradients = torch.autograd.grad(measured.sum(), pictures, materialize_grads=True) if connected else ()
            total += measured.detach().to(total)
            for row, gradient in zip(self.rows, gradients, strict=False):
                signs[row, : gradient.numel()] += gradient.flatten()
        values = total / self.draws
        if len(self.rows) < len(points):
            values = torch.full_like(self.best_values, -torch.inf).index_put((self._places,), values)
        self._stepped |= with_gradient
        self._not_finite |= ~signs.sum(1).isfinite() | values.isnan()
        signs = signs.nan_to_num_(0).sign_()
        self._moved |= (signs.amax(1) > 0) | (signs.amin(1) < 0)

        improved = values > self.best_values
        if self.is_broken is not None:
            is_wanted = [True] * len(points) if check_all else improved.tolist()
            checked = {
                row: picture.detach() for row, picture in zip(self.rows, pictures, strict=True) if is_wanted[row]
            }
            broken = list(compress(checked, self.is_broken(list(checked.values()), list(checked)))) if checked else []
            if broken:
                improved[broken] = True
                self.rows = [row for row in self.rows if row not in broken]
                self._places = torch.tensor(self.rows, dtype=torch.long, device=points.device)
        _take_rows(self.best, points, improved)
        self.best_values = torch.where(improved, values, self.best_values)
        return values, signs, improved

    def result(self, points: Tensor | None = None) -> AttackResult:
        """Each picture's best point, unless others are given."""
        faulty = self._not_finite | (~self._moved & self._stepped)
        delivered = _delivered(self.budget, self.best if points is None else points)
        values, faults = torch.stack([self.best_values, faulty]).cpu()
        return AttackResult(delivered, values, faults.bool())


def _take_rows(target: Tensor, source: Tensor, rows: Tensor) -> None:
    """In place. A new matrix of a whole batch's pixels can cost more than a small model's pass."""
    target.lerp_(source, rows[:, None].to(target.dtype))


def _delivered(budget: Budget, points: Tensor) -> list[Tensor]:
    return to_host(budget.pictures(budget.project(points)))


def noise(pictures: Sequence[Tensor], epsilon: float, seeds: Sequence[int] | None = None) -> AttackResult:
    """The control: every value moves by the whole budget, in a random direction."""
    budget = Budget(pictures, epsilon)
    zeros = torch.zeros(len(pictures))
    return AttackResult(_delivered(budget, budget.start("corner", seeds)), zeros, zeros.bool())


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
    draws: int = 1,
    keep_best: bool = True,
) -> AttackResult:
    """Projected sign-gradient ascent. By default the steps add up to 2.5 epsilon, which crosses the whole box.

    `keep_best=False` returns the last point, as Eq. 2 of AdPO does, and saves a forward pass. Each value and
    gradient is the mean of `draws` calls, for an objective that is random.
    """
    budget = Budget(pictures, epsilon)
    if not budget.radius:
        return noise(pictures, 0)
    stride = 2.5 * budget.radius / max(steps, 1)
    if step_size is not None:
        stride = 255 * check_epsilon(step_size, "The step size", whole_levels=False)
    points = budget.start(start, seeds)
    search = SearchState(objective, budget, points, is_broken, draws)
    for _ in range(steps):
        _, signs, _ = search.measure(points)
        if not search.rows:
            return search.result()
        points = budget.project(points.add(signs, alpha=stride))
    if not keep_best:
        return search.result(points)
    search.measure(points, with_gradient=False)
    return search.result()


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
    draws: int = 1,
) -> AttackResult:
    """Auto-PGD (Croce and Hein, 2020). `step_size` is the first step, two epsilon by default.

    At each checkpoint, a picture that stopped making progress halves its step and returns to its best point.
    Each value and gradient is the mean of `draws` calls, for an objective that is random.
    """
    budget = Budget(pictures, epsilon)
    if not budget.radius:
        return noise(pictures, 0)
    first = 2 * budget.radius if step_size is None else 255 * check_epsilon(step_size, "The step size", False)
    points = previous = budget.start(start, seeds)
    search = SearchState(objective, budget, points, is_broken, draws)
    values, signs, _ = search.measure(points, with_gradient=steps > 0)
    best_signs, best_at_checkpoint = signs.clone(), search.best_values
    strides = torch.full_like(values, first)
    rises = torch.zeros_like(values)
    halved = torch.ones_like(values, dtype=torch.bool)
    periods = checkpoints(steps)

    for step in range(1, steps + 1):
        if not search.rows:
            break
        ahead = budget.project(signs.mul_(strides[:, None]).add_(points))
        if step > 1:
            ahead = budget.project(ahead.lerp_(previous.neg_().add_(points, alpha=2), _MOMENTUM))
        previous, points, before = points, ahead, values
        values, signs, improved = search.measure(points, with_gradient=step < steps)
        _take_rows(best_signs, signs, improved)
        rises += values > before

        if step in periods:
            stalled = ~halved & (search.best_values <= best_at_checkpoint)
            halved = (rises <= _RISING_SHARE * periods[step]) | stalled
            strides = torch.where(halved, strides / 2, strides)
            _take_rows(points, search.best, halved)
            _take_rows(signs, best_signs, halved)
            rises, best_at_checkpoint = torch.zeros_like(rises), search.best_values
    return search.result()


def checkpoints(steps: int) -> dict[int, int]:
    """APGD's checkpoints, each with the steps since the last: 22% of the run, then 3% fewer each time, down to 6%."""
    period, shrink, shortest = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    periods, step = {}, period
    while step < steps:
        periods[step] = period
        period = max(period - shrink, shortest)
        step += period
    return periods
