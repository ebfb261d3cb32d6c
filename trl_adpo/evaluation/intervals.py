"""Bootstrap intervals. Photos are resampled whole, since questions about one photo are not independent."""

from collections.abc import Mapping

import numpy as np

RESAMPLES = 2000
Ratios = Mapping[str, tuple[float, float]]  # each photo's part of a numerator and a denominator


def estimate(ratios: Ratios, seed: int, baseline: Ratios | None = None) -> tuple[float, list[float]]:
    """The ratio of sums and its 95% interval. With a baseline, the paired difference from it on shared photos."""
    photos = [photo for photo in ratios if baseline is None or photo in baseline]
    parts = np.array([[*ratios[photo], *(baseline[photo] if baseline else (0, 0))] for photo in photos], dtype=float)
    generator = np.random.default_rng(seed)
    resampled = (parts[generator.integers(len(parts), size=len(parts))].sum(0) for _ in range(RESAMPLES))
    sums = np.array([parts.sum(0), *resampled]).reshape(-1, 2, 2)
    values = np.divide(sums[..., 0], sums[..., 1], out=np.zeros(sums.shape[:2]), where=sums[..., 1] > 0)
    differences = values[:, 0] - values[:, 1]
    return float(differences[0]), np.percentile(differences[1:], [2.5, 97.5]).tolist()
