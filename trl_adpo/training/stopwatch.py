"""The time that each phase of a step takes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """An accelerator's own events time its work, so that the host waits for it only when the times are read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)
        self._events: list[tuple[str, torch.Event, torch.Event]] = []

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        if self._device.type == "cuda":
            start = self._event()
            yield
            self._events.append((phase, start, self._event()))
        else:
            started = time.perf_counter()
            yield
            self._seconds[phase] += time.perf_counter() - started

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        if self._events:
            self._events[-1][2].synchronize()
        for phase, start, end in self._events:
            seconds[phase] += start.elapsed_time(end) / 1000
        self._events.clear()
        return seconds

    def _event(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event
