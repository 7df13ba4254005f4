"""An agent's normalisers, whose statistics travel with its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.backend.tensors import uploaded
from parl_agents.data.rollout import Rollout
from parl_agents.errors import InputError
from parl_agents.preprocessors.observations import FLOAT64, ObservationPreprocessor, with_deviations
from parl_agents.preprocessors.rewards import RETURN, REWARD, RewardScaler, StdScaler
from parl_agents.settings.groups import AgentSettings

PREFIX = "preprocessing/"
_OF_REWARDS = (f"{PREFIX}{RETURN}/", f"{PREFIX}{REWARD}/")
Statistics = Mapping[str, Any]
"""By path, the moments of observations and of returns, and the `Extremes` of rewards."""


class Preprocessing:
    """An agent's normalisers.

    Actors `measure` what they saw and the learner merges it, so the statistics cover every step. `raw` and
    `sets` are those of `ObservationPreprocessor`.
    """

    def __init__(
        self,
        observation_space: Any,
        settings: AgentSettings,
        gamma: float,
        raw: Collection[str],
        sets: Mapping[str, str | None] | None = None,
    ) -> None:
        self._scale = settings.observation_scale
        self.observations = ObservationPreprocessor(observation_space, settings, raw, sets, uploaded)
        scaler = StdScaler if settings.scale_rewards == "std" else RewardScaler
        self.rewards = scaler(gamma) if settings.scale_rewards else None

    def measure(self, rollout: Rollout) -> dict[str, Any]:
        """Return the statistics of one actor's next rollout."""
        of_rewards = (
            self.rewards.measure(rollout.reward, rollout.first, rollout.valid) if self.rewards else {}
        )
        return self.observations.measure(rollout.obs, rollout.valid) | of_rewards

    def measure_transitions(self, obs: Nest, reward: np.ndarray | None = None) -> dict[str, Any]:
        """Return the statistics of a flat batch of steps, which may be in any order."""
        valid = np.ones((1, len(nests.leaves(obs)[0])), bool)
        of_rewards = self.rewards.measure_unordered(reward) if self.rewards and reward is not None else {}
        return self.observations.measure(nests.index(obs, None), valid) | of_rewards

    def unfitted(self) -> set[str]:
        """Return the paths of the statistics that have seen nothing yet."""
        paths = {path for path, one in self._statistics().items() if path != REWARD and not one.samples}
        return paths | {REWARD} if RETURN in paths else paths

    def absorb(self, measured: Statistics, paths: Collection[str] | None = None) -> None:
        """Merge measured statistics into ours: all of them, or those with these `paths`."""
        self._merge([measured], measured.keys() if paths is None else paths)

    @contextlib.contextmanager
    def absorbing(self, statistics: Sequence[Statistics]) -> Iterator[None]:
        """Absorb `statistics` around the update on the steps that they measure, unless that fails.

        Learning should see observations as acting did, so they are absorbed afterwards. Rewards are absorbed
        before, and so are the first observations, without which the model would see only zeros.
        """
        earlier = self._statistics()
        first = {RETURN, REWARD} | self.unfitted()
        self._merge(statistics, first)
        try:
            yield
        except BaseException:
            self._set_statistics(earlier)
            raise
        self._merge(statistics, earlier.keys() - first)

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return the statistics as named arrays.

        `observation_scale` is part of a name, so that weights which were learned with another are told apart.
        """
        is_scaled = self._scale != 1 and self.observations.is_standardizing
        marks = {f"{PREFIX}observation_scale={self._scale}": np.array(self._scale)} if is_scaled else {}
        if self.observations.needs_float64:
            marks[FLOAT64] = np.array(True)
        return marks | _as_weights(self._statistics())

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Take the statistics from an agent's weights."""
        weights = self._completed(weights)
        statistics = {
            path: one._make(np.array(weights[f"{PREFIX}{path}/{field}"]) for field in one._fields)
            for path, one in self._statistics().items()
        }
        self._set_statistics(statistics, in_float32=FLOAT64 not in weights)

    def check(self, weights: Mapping[str, np.ndarray]) -> None:
        """Refuse weights that were learned with other preprocessing."""
        ours, theirs = (
            {name: one.shape for name, one in side.items() if name.startswith(PREFIX) and name != FLOAT64}
            for side in (self.get_weights(), self._completed(weights))
        )
        if ours != theirs:
            had, has = (
                dict(sorted(a.items() - b.items())) or "none" for a, b in ((theirs, ours), (ours, theirs))
            )
            raise InputError(
                f"The weights were learned with other preprocessing. Only the weights have: {had}. Only "
                f"this agent has: {has}. Use the same normalisation settings as in training."
            )

    def _completed(self, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Put our statistics of rewards in the place of incomplete ones. They do not change the policy."""
        weights = with_deviations(weights)
        if f"{PREFIX}{REWARD}/largest" in weights:
            return weights
        others = {name: array for name, array in weights.items() if not name.startswith(_OF_REWARDS)}
        return others | _as_weights(self._of_rewards())

    def _merge(self, statistics: Sequence[Statistics], paths: Collection[str]) -> None:
        for measured in statistics:
            own = self._statistics()
            self._set_statistics(
                {path: own[path].merge(measured[path]) for path in measured if path in paths}
            )

    def _set_statistics(self, statistics: Statistics, in_float32: bool = False) -> None:
        if self.rewards and RETURN in statistics:
            self.rewards.moments = statistics[RETURN]
        if self.rewards and REWARD in statistics:
            self.rewards.extremes = statistics[REWARD]
        if observed := {path: one for path, one in statistics.items() if path not in (RETURN, REWARD)}:
            self.observations.set_moments(observed, in_float32)

    def _statistics(self) -> dict[str, Any]:
        return self.observations.moments | self._of_rewards()

    def _of_rewards(self) -> dict[str, Any]:
        return {RETURN: self.rewards.moments, REWARD: self.rewards.extremes} if self.rewards else {}


def _as_weights(statistics: Statistics) -> dict[str, np.ndarray]:
    return {
        f"{PREFIX}{path}/{field}": np.array(array)
        for path, one in statistics.items()
        for field, array in one._asdict().items()
    }
