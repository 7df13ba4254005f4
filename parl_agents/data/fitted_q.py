"""Fitted Q evaluation (Le et al., 2019): Q ← the regression of r + γ Q(s', π(s')) on (s, a), repeated.

The regression is linear in fixed features. So the data are passed over once, and each of the many
iterations that a long horizon needs is only a product of a matrix and a vector.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_ROWS_IN_A_CHUNK = 512
_MOST_ITERATIONS, _NEGLIGIBLE = 3000, 1e-5
_RIDGES = 10.0 ** np.arange(-3, 12)
"""The least of these penalties is taken with which the iteration stays bounded."""
_WIDTH = 0.7
"""The kernel's scale, as a share of the typical distance between two steps."""
_MOST_EMPHASIS = 50


class Points(NamedTuple):
    """Transitions as vectors. Each vector is an observation followed by an action."""

    taken: np.ndarray
    """Each step's observation and logged action."""
    reward: np.ndarray
    goes_on: np.ndarray
    """False for a step that terminated."""
    following: np.ndarray
    """Each step's next observation, with the policy's action."""
    starts: np.ndarray
    """The first observation of each episode, with the policy's action."""
    observed: int
    """How many entries of a vector are the observation's."""
    episodes: int
    """From how many episodes the starts are."""


class Solution(NamedTuple):
    """The policy's value over some horizon."""

    value: float
    visits: np.ndarray
    """For each step, how much its reward counts in the value: the policy's discounted visits."""
    errors: np.ndarray
    """For each step, its TD error."""
    start_values: np.ndarray
    weights: np.ndarray


def fit(
    points: Points, gamma: float, horizon: float, sizes: Sequence[int], random: np.random.Generator
) -> list[tuple[Regression, Solution]]:
    """Return the last few of a series of fits with these numbers of features, or one exact fit of a table.

    Each fit stresses the directions in which the last found Q to change, and the steps that it found the
    policy to visit. The iteration contracts under the policy's own distribution of steps.
    """
    if (table := Table(points)).is_adequate:
        return [(table, table.solve(gamma, horizon))]
    metric, emphasis, fits = (
        np.eye(points.observed),
        np.ones(len(points.reward)),
        list[tuple[Regression, Solution]](),
    )
    for size in sizes:
        model = Kernel(points, size, random, metric, emphasis)
        fits = [*fits[-3:], (model, solution := model.solve(gamma, horizon))]
        visits = solution.visits.clip(0)
        visits = (visits / visits.mean()).clip(0, _MOST_EMPHASIS)
        metric, emphasis = model.better_metric(solution), 0.3 * emphasis + 0.7 * visits / visits.mean()
    return fits


class Unstable(ArithmeticError):
    """Extrapolated values feed on one another, and grow without bound."""


class Regression(abc.ABC):
    """A linear model of Q. Subclasses set the three vectors below, which have one entry for each weight."""

    of_rewards: np.ndarray
    """The weights that fit the rewards."""
    of_ones: np.ndarray
    """The weights of the constant 1."""
    start: np.ndarray
    """The mean features of the starts."""

    def __init__(self, points: Points) -> None:
        self.points = points

    def solve(self, gamma: float, horizon: float) -> Solution:
        """Iterate for `horizon` steps, which may be infinite if `gamma` is below 1."""
        step, reached = self.of_rewards, self.start
        weights, visited = np.zeros_like(step), np.zeros_like(step)
        rewards, alive = [], []
        for k in range(int(min(horizon, _MOST_ITERATIONS))):
            if not k % 10:
                self._check(step)
            weights += gamma**k * step
            visited += gamma**k * reached
            rewards.append(gamma**k * self.start @ step)
            alive.append(gamma**k * reached @ self.of_ones)
            step, reached = self._backup(step), self._advance(reached)
            if gamma ** (k + 1) < _NEGLIGIBLE:
                break
        taken, following, starts = self._values(np.stack([weights, gamma ** len(rewards) * step], 1))
        errors = self.points.reward + gamma * self.points.goes_on * following[:, 0] - taken.sum(1)
        rest = _rest(alive, gamma, horizon)
        value = sum(rewards) + rest * sum(rewards[len(rewards) // 2 :])
        visits = self._visits(visited) * (1 + rest * sum(alive[len(alive) // 2 :]) / sum(alive))
        return Solution(float(value), visits, errors, starts[:, 0], weights)

    def _check(self, weights: np.ndarray) -> None:  # noqa: B027 (an average cannot grow)
        """Raise `Unstable` unless these weights could be those of an expected reward."""

    @abc.abstractmethod
    def _backup(self, weights: np.ndarray) -> np.ndarray:
        """Return the weights that fit the next step's values under these."""

    @abc.abstractmethod
    def _advance(self, features: np.ndarray) -> np.ndarray:
        """Return the expected features one step later. This is the transpose of `_backup`."""

    @abc.abstractmethod
    def _values(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return the values of `taken`, `following` and `starts`."""

    @abc.abstractmethod
    def _visits(self, features: np.ndarray) -> np.ndarray:
        """Return the weight of each step in the sum of `taken` that has these features."""


def _rest(alive: list[float], gamma: float, horizon: float) -> float:
    """Return the steps that were not iterated, as a multiple of the later half of those that were."""
    done, quarter = len(alive), len(alive) // 4
    if done >= horizon or done < _MOST_ITERATIONS or alive[-1] <= 0:
        return 0.0
    ratio = sum(alive[-quarter:]) / max(sum(alive[-2 * quarter : -quarter]), alive[-1])
    rate = min(max(ratio, 0) ** (1 / quarter), gamma, 1 - 1e-12)
    half = rate ** (done - done // 2)
    return half * (1 - rate ** (horizon - done)) / (1 - half)


class Table(Regression):
    """One weight for each distinct pair of observation and action, which makes the regression a mean.

    A pair that was never logged has the mean value of all steps.
    """

    def __init__(self, points: Points) -> None:
        super().__init__(points)
        rows = np.concatenate([points.taken, points.following, points.starts]) + np.float32(0)  # No -0.
        distinct, numbers = np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_inverse=True)
        size, steps = len(distinct), len(points.taken)
        self._numbers = taken, following, starts = np.split(numbers, [steps, 2 * steps])
        counts = np.bincount(taken, minlength=size)
        self._unseen, self._usual, self._share = counts == 0, counts / steps, 1 / counts.clip(1)
        coverage = 1 - self._unseen[np.append(following[points.goes_on], starts)].mean()
        self.is_adequate = coverage > 0.9 and (counts[taken] > 1).mean() > 0.9
        """Whether nearly all logged pairs recur, and nearly all of the policy's were logged."""
        edges, repeats = np.unique((taken * size + following)[points.goes_on], return_counts=True)
        self._from, self._to = np.divmod(edges, size)
        self._chance = repeats * self._share[self._from]
        self.of_rewards = self._filled(np.bincount(taken, points.reward, size) * self._share)
        self.of_ones, self.start = np.ones(size), np.bincount(starts, minlength=size) / len(starts)

    def rare_share(self, solution: Solution) -> float:
        """Return the share of the policy's visits to pairs that were logged too seldom to show a variance."""
        visits = solution.visits.clip(0)
        return float(visits[self._share[self._numbers[0]] >= 1 / 2].sum() / max(visits.sum(), 1e-12))

    def _filled(self, values: np.ndarray) -> np.ndarray:
        return np.where(self._unseen, self._usual @ values, values)

    def _spread(self, features: np.ndarray) -> np.ndarray:
        return features * ~self._unseen + self._usual * features[self._unseen].sum()

    def _backup(self, weights: np.ndarray) -> np.ndarray:
        return self._filled(np.bincount(self._from, self._chance * weights[self._to], len(weights)))

    def _advance(self, features: np.ndarray) -> np.ndarray:
        return np.bincount(self._to, self._chance * self._spread(features)[self._from], len(features))

    def _values(self, weights: np.ndarray) -> list[np.ndarray]:
        return [weights[numbers] for numbers in self._numbers]

    def _visits(self, features: np.ndarray) -> np.ndarray:
        return (self._spread(features) * self._share)[self._numbers[0]]


class Kernel(Regression):
    """Ridge regression on a constant, and on a Matérn kernel around `size` of the logged steps.

    Distances are taken after the observations have been multiplied by `metric`. Each step's squared error
    is weighted by its `emphasis`.
    """

    def __init__(
        self, points: Points, size: int, random: np.random.Generator, metric: np.ndarray, emphasis: np.ndarray
    ) -> None:
        super().__init__(points)
        self._emphasis = emphasis
        self._map = np.eye(points.taken.shape[1], dtype=np.float32)
        self._map[: points.observed, : points.observed] = metric
        candidates = random.choice(len(emphasis), 8 * size, p=emphasis / emphasis.sum())
        self._centres = _spread_out(points.taken[candidates], self._map, size, random)
        typical = np.sqrt(2 * (self._centres @ self._map).var(0).sum())
        self._map /= _WIDTH * typical or 1
        self._mapped = self._centres @ self._map
        self._at_centres = self._features(self._centres)
        width = len(self._centres) + 1
        self._gram, self._targets = np.zeros((width, width)), np.zeros((width, width + 1))
        for rows in _chunks(points.taken):
            root = np.sqrt(emphasis[rows, None])
            taken, following = self._features(points.taken[rows]), self._features(points.following[rows])
            taken *= root
            following *= root * points.goes_on[rows, None]
            self._gram += taken.T @ taken
            self._targets[:, 1:] += taken.T @ following
            self._targets[:, 0] += (root[:, 0] * points.reward[rows]) @ taken
        sums = [self._features(points.starts[rows]).sum(0) for rows in _chunks(points.starts)]
        self.start, self.of_ones = np.sum(sums, 0) / len(points.starts), np.eye(1, width)[0]
        rewards = points.reward if points.goes_on.all() else np.append(points.reward, 0)
        margin = np.ptp(rewards) + 1e-4 * np.abs(rewards).max()
        self._ridges, self._bounds = iter(_RIDGES), (rewards.min() - 2 * margin, rewards.max() + 2 * margin)
        self._penalize()

    def solve(self, gamma: float, horizon: float) -> Solution:
        while True:
            try:
                return super().solve(gamma, horizon)
            except Unstable:
                self._penalize()

    def better_metric(self, solution: Solution) -> np.ndarray:
        """Return a metric that stretches the directions in which Q changes."""
        apart, observed = self._mapped, self.points.observed
        pull = np.exp(-distances(apart, apart)) * solution.weights[1:]
        slopes = ((pull @ apart - pull.sum(1, keepdims=True) * apart) @ self._map.T)[:, :observed]
        sizes, axes = np.linalg.eigh(slopes.T @ slopes)
        if not sizes.max() > 0:
            return np.eye(observed)
        metric = axes * (sizes / sizes.max()).clip(1e-6) ** 0.25
        seen = self._centres[:, :observed]
        # However many features there are, an action then weighs about as much as one of four.
        return metric * np.sqrt(min(seen.var(0).sum(), 4) / ((seen @ metric).var(0).sum() or 1))

    def _penalize(self) -> None:
        """Solve the regression with the next larger penalty. The constant has none."""
        penalty = np.zeros_like(self._gram)
        penalty[1:, 1:] = self._at_centres[:, 1:] + 1e-4 * np.eye(len(self._centres))
        self.ridge = next(self._ridges)
        self._system = self._gram + self.ridge * penalty
        solved = np.linalg.solve(self._system, self._targets)
        self.of_rewards, self._step = solved[:, 0].copy(), solved[:, 1:].copy()

    def _features(self, x: np.ndarray) -> np.ndarray:
        features, apart = np.ones((len(x), len(self._mapped) + 1)), distances(x @ self._map, self._mapped)
        features[:, 1:] = (1 + apart) * np.exp(-apart)
        return features

    def _check(self, weights: np.ndarray) -> None:
        values, (low, high) = self._at_centres @ weights, self._bounds
        if ((low <= values) & (values <= high)).mean() < 0.95:
            raise Unstable

    def _backup(self, weights: np.ndarray) -> np.ndarray:
        return self._step @ weights

    def _advance(self, features: np.ndarray) -> np.ndarray:
        return features @ self._step

    def _values(self, weights: np.ndarray) -> list[np.ndarray]:
        return [self._at(x, weights) for x in (self.points.taken, self.points.following, self.points.starts)]

    def _visits(self, features: np.ndarray) -> np.ndarray:
        return self._emphasis * self._at(self.points.taken, np.linalg.solve(self._system, features))

    def _at(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.concatenate([self._features(x[rows]) @ weights for rows in _chunks(x)])


def distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the distance of each row of `x` from each row of `y`."""
    squares = x @ (-2 * y.T)
    squares += (x * x).sum(1)[:, None]
    squares += (y * y).sum(1)
    return np.sqrt(np.abs(squares, out=squares), out=squares)


def _spread_out(x: np.ndarray, mapping: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """Choose distinct rows as k-means++ does, so that rare regions get some too."""
    mapped, nearest, chosen = x @ mapping, np.full(len(x), np.inf), [0]
    while len(chosen) < size:
        nearest = np.minimum(nearest, np.square(mapped - mapped[chosen[-1]]).sum(1))
        if not (total := np.cumsum(nearest))[-1]:
            break
        chosen.append(int(total.searchsorted(random.random() * total[-1])))
    return x[chosen]


def _chunks(x: np.ndarray) -> Iterator[slice]:
    return (slice(start, start + _ROWS_IN_A_CHUNK) for start in range(0, len(x), _ROWS_IN_A_CHUNK))
