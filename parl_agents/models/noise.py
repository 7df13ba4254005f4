"""The noise from which actions are sampled. While an actor collects, it can be correlated in time."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import paddle
from paddle import Tensor

from parl_agents.backend import recording

_active: contextvars.ContextVar[CorrelatedNoise] = contextvars.ContextVar("noise")


def normal(shape: Sequence[int]) -> Tensor:
    """Draw standard normal numbers with a row for each environment."""
    if (process := _active.get(None)) is None:
        return paddle.randn(shape)
    draw = process.draws = process.draws + 1
    return recording.fed(lambda: _active.get().values(draw, shape), shape)


def uniform(shape: Sequence[int], low: float, high: float) -> Tensor:
    """Draw uniform numbers. Correlated ones are those of `normal`, through its distribution function."""
    if _active.get(None) is None:
        return paddle.uniform(shape, min=low, max=high)
    return ((high + low) / 2 + (high - low) / 2 * (normal(shape) / math.sqrt(2)).erf()).clip(low, high)


class CorrelatedNoise:
    """An AR(1) process ε ← ρε + √(1 - ρ²) ξ for each number that a step draws, with ρ = 1 - 1/τ.

    Each ε is standard normal, so each action by itself is a true sample of the policy. At each restart an
    environment gets such noise with the probability `share()`, and else white noise.
    """

    def __init__(self, tau: float, share: Callable[[], float]) -> None:
        self._tau, self._share = tau, share
        self.draws = 0
        """The number of calls of `normal` in this step."""
        self.restart()

    def restart(self) -> None:
        """Forget the past noise, so that a checkpoint need not hold it."""
        self._rho: np.ndarray = np.zeros((0, 1))
        self._last: dict[int, np.ndarray] = {}
        self._present: dict[int, np.ndarray] = {}

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Make `normal` and `uniform` give the next step's noise within this context."""
        self._last, self._present, self.draws = self._present, {}, 0
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def values(self, draw: int, shape: Sequence[int]) -> np.ndarray:
        """Return the numbers of this step's `draw`-th call. They stay the same until the next step."""
        if draw not in self._present:
            new = np.random.standard_normal(shape).reshape(-1, shape[-1])
            if len(self._rho) != len(new):
                self._rho = (1 - 1 / self._tau) * (np.random.random((len(new), 1)) < self._share())
            if (last := self._last.get(draw)) is not None and last.shape == new.shape:
                new = self._rho * last + np.sqrt(1 - self._rho**2) * new
            self._present[draw] = new
        return self._present[draw].reshape(shape).astype(np.float32)
