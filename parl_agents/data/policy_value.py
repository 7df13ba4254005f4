"""A policy's value from a dataset alone, with its interval, and how well the data cover its actions."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.data.dataset import Dataset
from parl_agents.data.fitted_q import Points, Solution, Table, distances, fit
from parl_agents.preprocessors import actions as action_forms

Policy = Callable[[Nest, Any], Nest]
"""It maps a batch of raw observations, and their masks or None, to the environment's actions."""

_SIZES, _QUICK_SIZES = (100, 100, 200, 200, 400, 400, 500), (50, 100, 150)
"""The numbers of features in successive fits."""
_MOST_ROWS, _MOST_TABULAR_ROWS, _MOST_NUMBERS = 40_000, 300_000, 200_000_000
_WIDEST, _PROJECTED = 128, 64
"""A wider field is projected at random onto so many dimensions."""
_TIME_BINS = 24
_SHORT = 10
"""In episodes of fewer steps, the last one counts for too much to be left out of a fit."""
_QUERIES, _NEIGHBOURS, _NEAR = 500, 50, 0.25


@dataclass(frozen=True)
class Estimate:
    """The result of `estimate`. All returns are discounted, and averaged over the logged episodes' starts."""

    value: float
    """The policy's return over `horizon`."""
    interval: tuple[float, float]
    """The interval of `value`. It allows for chance, the error of the fit, and actions outside the data."""
    episode_return: float
    """The policy's return within `episode_length` steps, which is comparable with `logged_return`."""
    episode_interval: tuple[float, float]
    """The interval of `episode_return`."""
    logged_return: float
    """The return of the policy that made the logs, within `episode_length` steps."""
    outside: float
    """The share of the policy's actions that are unlike all logged actions in similar states."""
    action_distance: float
    """The mean distance to the nearest such action, in standard deviations, or 1 if discrete ones differ."""
    gamma: float
    """The discount."""
    horizon: int | None
    """The steps that `value` counts, or None if it goes on until an episode terminates."""
    episode_length: int
    """The length of the longest logged episode, or `horizon` if that is less."""
    episodes: int
    """The number of logged episodes."""
    steps: int
    """The number of logged steps that could be used."""

    def __str__(self) -> str:
        def ranged(value: float, interval: tuple[float, float]) -> str:
            return "{:.5g}  ({:.5g} to {:.5g})".format(value, *interval)

        within = f" in {self.episode_length:,} steps" * (self.episode_return != self.value)
        rows = {
            "value" + (f" in {self.horizon:,} steps" if self.horizon else ""): ranged(
                self.value, self.interval
            ),
            **({f"return{within}": ranged(self.episode_return, self.episode_interval)} if within else {}),
            f"logged policy's return{within}": f"{self.logged_return:.5g}",
            "actions outside the data": f"{self.outside:.0%}, mean distance {self.action_distance:.2f}",
        }
        discount = "not discounted" if self.gamma == 1 else f"all discounted by gamma={self.gamma:g}"
        head = f"From {self.steps:,} steps in {self.episodes:,} episodes, {discount}:"
        return "\n".join([head, *(f"  {name:<{max(map(len, rows))}}  {text}" for name, text in rows.items())])


def estimate(dataset: Dataset, policy: Policy, gamma: float, horizon: int | None, seed: int) -> Estimate:
    """Evaluate `policy` on a sample of the dataset that is large enough for the size of the model."""
    random, observed = np.random.default_rng(seed), nests.leaves(spaces.as_nest(dataset.observation_space))
    is_tabular = all(map(spaces.choices, observed))
    most = _MOST_TABULAR_ROWS if is_tabular else _MOST_ROWS
    most = min(most, _MOST_NUMBERS // sum(map(spaces.size, observed)))
    sample = _Sample(dataset, dataset.sample(random, most), policy, gamma, horizon, random)
    fits = fit(sample.points, gamma, sample.steps, _SIZES, random)
    (regression, last), actions = fits[-1], dataset.action_space
    is_tabular |= isinstance(regression, Table)  # Numbers in a Box can be as few as discrete values.
    outside, distance, doubt = _outside(sample.points, last, actions, is_tabular, random)
    doubt = min(1.0, doubt + regression.rare_share(last)) if isinstance(regression, Table) else doubt
    whole = part = _summary(sample.points, [solution for _, solution in fits], gamma, sample.steps, doubt)
    length = int(min(sample.longest, sample.steps))
    if sample.is_cut and length < sample.steps and gamma**length > 1e-3:
        part = _summary(sample.points, [one.solve(gamma, length) for one, _ in fits], gamma, length, doubt)
    if sample.hides_time(fits[-1][1].errors):
        # Within the logged lengths the step's number can stand in for what is hidden. Beyond, it cannot.
        solutions = [solution for _, solution in fit(sample.timed, gamma, length, _SIZES, random)]
        blind, part = part[0], _summary(sample.timed, solutions, gamma, length, doubt)
        error = (part[0] - blind) * _discounts(gamma, sample.steps) / _discounts(gamma, length)
        low, high = whole[1]
        whole = (
            part
            if length == sample.steps
            else (whole[0] + error, (low + min(0, 2 * error), high + max(0, 2 * error)))
        )
    logged = dataset.logged_return(gamma, length)
    counts = length, dataset.episodes, dataset.steps
    return Estimate(*whole, *part, logged, outside, distance, gamma, sample.horizon, *counts)


def held_out_value(dataset: Dataset, policy: Policy, gamma: float) -> float:
    """Return a quick estimate from the held-out steps. It draws the same numbers for every policy."""
    random = np.random.default_rng(0)
    sample = _Sample(dataset, dataset.judged_rows, policy, gamma, None, random)
    solution = fit(sample.points, gamma, sample.steps, _QUICK_SIZES, random)[-1][1]
    return _summary(sample.points, [solution], gamma, sample.steps, 0.0)[0]


class _Sample:
    """Some steps of a dataset with the policy's actions, as vectors without units."""

    def __init__(
        self,
        dataset: Dataset,
        rows: np.ndarray,
        policy: Policy,
        gamma: float,
        horizon: int | None,
        random: np.random.Generator,
    ) -> None:
        firsts, lengths, terminated = dataset.episode_bounds()
        self.longest = int(lengths.max())
        self.is_cut = bool((~terminated & (lengths == self.longest)).any() or (~terminated).mean() > 0.1)
        # Terminations that pile up at one length come from a clock, which the observations may not show.
        has_clock = (terminated & (lengths == self.longest)).sum() >= max(2, len(lengths) / 20)
        self.horizon = horizon or (self.longest if gamma == 1 and self.is_cut else None)
        self.steps: float = self.horizon or (math.inf if gamma < 1 else 10 * self.longest)
        """The horizon of the iteration."""
        if has_clock:
            self.steps = min(self.steps, self.longest)

        both = dataset.observation_space, dataset.action_space
        some = dataset.transitions(rows[random.integers(len(rows), size=200)], 1.0)
        seen, done = _Encoder(both[0], some.obs, random), _Encoder(both[1], some.action, random)

        def vectors(obs: Nest, action: Nest, time: np.ndarray) -> np.ndarray:
            return np.hstack([seen(obs), time[:, None], done(action)])

        def chosen(obs: Nest, mask: Any, time: np.ndarray) -> np.ndarray:
            obs = nests.map_leaves(lambda one, x: x.astype(one.dtype), spaces.as_nest(both[0]), obs)
            return vectors(obs, action_forms.from_env(both[1], policy(obs, mask)), time)

        def pieces(rows: np.ndarray) -> list[np.ndarray]:
            return np.array_split(rows, min(len(rows), 1 + len(rows) * max(seen.numbers, 500) // 2_000_000))

        parts = []
        for piece in pieces(rows):
            batch, time = (
                dataset.transitions(piece, 1.0),
                piece - firsts[firsts.searchsorted(piece, "right") - 1],
            )
            following = (taken := vectors(batch.obs, batch.action, time)).copy()
            if (goes_on := batch.discount > 0).any():  # What follows a termination may be no observation.
                following[goes_on] = chosen(
                    *nests.index((batch.next_obs, batch.next_mask, time + 1), goes_on)
                )
            parts.append((taken, batch.reward.astype(float), goes_on, following, time))
        taken, reward, goes_on, following, self._time = nests.concatenate(parts)
        first_rows = random.permutation(firsts)[: max(1000, len(rows) // 10)]
        if len(first_rows) < 500 and len(rows) > 5000:  # A stochastic policy is asked more than once.
            first_rows = np.tile(first_rows, 500 // len(first_rows))
        batches = (dataset.transitions(piece, 1.0) for piece in pieces(first_rows))
        starts = np.concatenate([chosen(one.obs, one.mask, 0 * one.reward) for one in batches])

        # A feature that never varies in the logs gets the spread of the policy's.
        spread = np.where(np.ptp(taken, axis=0) > 0, taken.std(0), np.abs(following - taken).max(0))
        is_coded = np.concatenate([seen.is_coded, [False], done.is_coded])
        mean, spread = taken.mean(0), np.where(is_coded | (spread == 0), 1, spread)
        taken, following, starts = (
            ((x - mean) / spread).astype(np.float32) for x in (taken, following, starts)
        )
        episodes = min(len(firsts), len(starts))
        self.timed = Points(taken, reward, goes_on, following, starts, len(seen.is_coded) + 1, episodes)
        """These points have the step's number as the last entry of the observation."""
        kept = (np.arange(taken.shape[1]) != len(seen.is_coded)).astype(np.float32)
        untimed = self.timed._replace(taken=taken * kept, following=following * kept, starts=starts * kept)
        self.points = untimed
        if has_clock:
            self._fit_to_clock(self._time < self.longest - 1, random)

    def _fit_to_clock(self, is_inner: np.ndarray, random: np.random.Generator) -> None:
        """Choose the points for episodes that terminate at one length. `is_inner` is false for that step.

        The step's number as an input spreads the data thin. If the last step pays like any other, the
        horizon can end the episodes in its place, and the fit does without that step.
        """
        untimed, self.points = self.points, self.timed
        if self.longest < _SHORT or is_inner.all() or not is_inner.any() or Table(self.timed).is_adequate:
            return
        errors = np.square(fit(untimed, 0.0, 1, _QUICK_SIZES[:1], random)[-1][1].errors)
        if errors[~is_inner].mean() <= 2 * errors[is_inner].mean() + 0.1 * untimed.reward[is_inner].var():
            by_step = ("taken", "reward", "goes_on", "following")
            self.points = untimed._replace(**{key: getattr(untimed, key)[is_inner] for key in by_step})
            self._time = self._time[is_inner]

    def hides_time(self, errors: np.ndarray) -> bool:
        """Tell whether the TD errors depend on the step's number, as they would not in a Markov process."""
        bins = self._time * min(self.longest, _TIME_BINS) // self.longest
        errors, counts = errors - errors.mean(), np.bincount(bins).clip(1)
        explained = (np.bincount(bins, errors) ** 2 / counts).sum()
        least = max(0.03, 5 * len(counts) / len(errors)) * np.square(errors).sum()
        is_visible = errors.std() > 1e-3 * np.abs(self.points.reward).max()
        return bool(self.points is not self.timed and is_visible and explained > least)


class _Encoder:
    """Turns a batch of a space's elements into vectors. Different discrete values lie about 2 apart."""

    def __init__(self, space: Any, examples: Nest, random: np.random.Generator) -> None:
        self._maps: list[Callable[[np.ndarray], np.ndarray]] = []
        parts = nests.leaves(spaces.as_nest(space))
        self.numbers, is_coded = sum(map(spaces.size, parts)), []
        for part, x in zip(parts, nests.leaves(examples), strict=True):
            x = x.reshape(len(x), -1)
            self._maps.append(self._map_of(part, x, random))
            is_coded += [bool(spaces.choices(part))] * self._maps[-1](x).shape[1]
        self.is_coded = np.array(is_coded)

    def __call__(self, nest: Nest) -> np.ndarray:
        pairs = zip(self._maps, nests.leaves(nest), strict=True)
        return np.hstack([one(x.reshape(len(x), -1)) for one, x in pairs], dtype=float)

    @staticmethod
    def _map_of(part: Any, examples: np.ndarray, random: np.random.Generator) -> Callable[[Any], np.ndarray]:
        if sizes := spaces.choices(part):
            # A row for each value. The remainder numbers them from 0, wherever the space starts.
            is_few, offsets = sum(sizes) <= _PROJECTED, np.cumsum([0, *sizes[:-1]])
            codes = np.eye(sum(sizes)) if is_few else random.normal(0, 32**-0.5, (sum(sizes), 32))
            return lambda x: sum(2**0.5 * codes[one] for one in (offsets + x.astype(int) % sizes).T)  # type: ignore
        if examples.shape[1] <= _WIDEST:
            return lambda x: x
        mean, spread = examples.mean(0, np.float32), 1 if spaces.image_shape(part) else examples.std(0)
        projection = random.standard_normal((_PROJECTED, len(mean))) / np.where(spread > 0, spread, 1)
        projection = projection.T.astype(np.float32)
        return lambda x: (x - mean) @ projection


def _discounts(gamma: float, steps: float) -> float:
    """Return the discounted return of a reward of 1 in each step."""
    return steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma)


def _summary(
    points: Points, solutions: list[Solution], gamma: float, steps: float, doubt: float
) -> tuple[float, tuple[float, float]]:
    """Return the value and its interval, within what the logged rewards allow.

    The standard error is that of each step's TD error, weighted by the policy's visits, and of the starts.
    The error of the fit is judged by how far the last fits differ. The share `doubt` could be anything.
    """
    last, value = solutions[-1], statistics.fmean(one.value for one in solutions[-2:])
    variance = np.square(last.visits * last.errors).sum() + last.start_values.var() / points.episodes
    margin = 2 * math.sqrt(variance + max((one.value - value) ** 2 for one in solutions))
    total = _discounts(gamma, steps)
    running, final = points.reward[points.goes_on], points.reward[~points.goes_on]
    extremes = [final.min(), final.max()] if len(final) else []
    if len(running):
        extremes += [
            r * total + x * (x * r >= 0) for r in (running.min(), running.max()) for x in (0, *extremes)
        ]
    worst, best = min(extremes), max(extremes)
    low, value, high = np.clip([value - margin, value, value + margin], worst, best).tolist()
    return value, (float(low - doubt * (low - worst)), float(high + doubt * (best - high)))


def _outside(
    points: Points, solution: Solution, action_space: Any, is_tabular: bool, random: np.random.Generator
) -> tuple[float, float, float]:
    """Compare the policy's actions with those that were logged in the nearest states.

    Return the share that lie outside, their mean distance, and by how much that share exceeds the logged
    actions' own, in all logged states or in those that the policy visits.
    """
    logged, cut = points.taken, points.observed
    logged = logged[random.permutation(len(logged))[: 100_000 if is_tabular else 20_000]]
    count = min(max(_NEIGHBOURS, 10 * spaces.options(action_space)), len(logged) // 10)
    parts = nests.leaves(spaces.as_nest(action_space))
    unit = math.sqrt(sum(4 * len(spaces.choices(part)) or spaces.size(part) for part in parts))

    def gaps(queries: np.ndarray, are_logged: bool = False) -> np.ndarray:
        found = []
        for start in range(0, len(queries), 25):
            some = queries[start : start + 25]
            apart = distances(some[:, :cut], logged[:, :cut])
            if are_logged:
                apart[np.arange(len(some)), start + np.arange(len(some))] = np.inf
            reach = apart.min(1) if is_tabular else np.partition(apart, count, 1)[:, count]
            for query, near in zip(some, apart <= reach[:, None] + 0.01, strict=True):
                found.append(np.linalg.norm(logged[near, cut:] - query[cut:], axis=1).min() / unit)
        return np.array(found)

    states = np.concatenate([points.following[points.goes_on], points.starts])
    visits = np.append(
        solution.visits.clip(0)[points.goes_on], np.full(len(points.starts), 1 / len(points.starts))
    )
    anywhere, visited = (
        gaps(states[random.choice(len(states), _QUERIES, p=p)]) for p in (None, visits / visits.sum())
    )
    own = gaps(logged[:_QUERIES], are_logged=True)
    is_discrete = all(map(spaces.choices, parts))
    limit = 0.01 if is_discrete else max(_NEAR, np.quantile(own, 0.95))
    share, usual = (anywhere > limit).mean(), 0 if is_tabular else (own > limit).mean()
    return (
        float(share),
        float(anywhere.mean()),
        float(max(0, (visited > limit).mean() - usual, 0 if is_tabular else share - usual)),
    )
