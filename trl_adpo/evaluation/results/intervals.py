"""95% intervals. The unit is the photo, since questions about one photo are not independent."""

import math
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

RESAMPLES = 2000
_DRAWS_AT_ONCE = 2**18
Ratios = Mapping[str, tuple[float, float]]  # each photo's part of a numerator and a denominator
_Z = NormalDist().inv_cdf(0.975)


def estimate(ratios: Ratios, seed: int, baseline: Ratios | None = None) -> tuple[float, list[float]]:
    """The ratio of sums and its bootstrap interval. With a baseline, the paired difference on shared photos."""
    photos = [photo for photo in ratios if baseline is None or photo in baseline]
    parts = np.array([[*ratios[photo], *(baseline[photo] if baseline else (0, 0))] for photo in photos], dtype=float)
    generator = np.random.default_rng(seed)
    at_once = max(min(RESAMPLES, _DRAWS_AT_ONCE // len(parts)), 1)
    resampled = (
        parts[generator.integers(len(parts), size=(min(at_once, RESAMPLES - done), len(parts)))].sum(1)
        for done in range(0, RESAMPLES, at_once)
    )
    sums = np.vstack([parts.sum(0), *resampled]).reshape(-1, 2, 2)
    values = np.divide(sums[..., 0], sums[..., 1], out=np.zeros(sums.shape[:2]), where=sums[..., 1] > 0)
    differences = values[:, 0] - values[:, 1]
    return float(differences[0]), np.percentile(differences[1:], [2.5, 97.5]).tolist()


def estimate_share(ratios: Ratios, baseline: Ratios | None = None) -> tuple[float, list[float]]:
    """As `estimate`, for a score from 0 to 100. A bootstrap would give 8 of 8 an interval of no width.

    It is Wilson's interval, and for a paired difference Newcombe's combination of the two.
    """
    photos = [photo for photo in ratios if baseline is None or photo in baseline]
    share, lower, upper, residuals = _wilson(np.array([ratios[photo] for photo in photos], dtype=float))
    if baseline is None:
        return share, [lower, upper]
    other, other_lower, other_upper, others = _wilson(np.array([baseline[photo] for photo in photos], dtype=float))
    spread = np.linalg.norm(residuals) * np.linalg.norm(others)
    correlation = float(residuals @ others / spread) if spread > 1e-12 else 0.0
    if correlation > 0:  # Newcombe's correction: a few photos that agree do not show that all would
        correlation = max(correlation - 1 / (2 * len(photos) * _deviation(share) * _deviation(other)), 0)

    def combined(first: float, second: float) -> float:
        return math.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0))

    difference = share - other
    below, above = combined(share - lower, other_upper - other), combined(upper - share, other - other_lower)
    return difference, [difference - below, difference + above]


def _deviation(percent: float) -> float:
    return math.sqrt(percent * (100 - percent)) / 100


def _wilson(parts: np.ndarray) -> tuple[float, float, float, np.ndarray]:
    """The share and its bounds in percent, and each photo's part of its error."""
    above, below = parts.T
    if not below.sum():
        return 0.0, 0.0, 100.0, np.zeros(len(parts))
    percent = min(float(above.sum() / below.sum()), 100.0)
    share, residuals = percent / 100, (above - percent * below) / below.sum() / 100
    # As many independent trials as would give this variance (Korn and Graubard). With none to go by, one a photo.
    variance, count = float(residuals @ residuals), float(np.count_nonzero(below))
    if variance > 1e-18:
        count = min(share * (1 - share) / variance, float(below.sum()))
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return (
        percent,
        float(np.clip(100 * (centre - half), 0, percent)),
        float(np.clip(100 * (centre + half), percent, 100)),
        residuals,
    )
