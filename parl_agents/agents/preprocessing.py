"""An agent's normalisers, whose statistics travel with its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.data.rollout import Rollout
from parl_agents.errors import InputError
from parl_agents.preprocessors.moments import Moments
from parl_agents.preprocessors.observations import ObservationPreprocessor
from parl_agents.preprocessors.outliers import OutlierWatch
from parl_agents.preprocessors.rewards import RETURN, RewardScaler
from parl_agents.settings.groups import AgentSettings

PREFIX = "preprocessing/"


class Preprocessing:
    """Actors `measure` what they saw, and the learner merges it, so the statistics cover every step."""

    def __init__(
        self, observation_space: Any, settings: AgentSettings, gamma: float, raw: Collection[str]
    ) -> None:
        self._gamma, self._is_invariant = gamma, settings.unit_invariant
        self.observations = ObservationPreprocessor(observation_space, settings, raw)
        self.rewards = RewardScaler(gamma, settings.unit_invariant) if settings.scale_rewards else None
        self._watch, self._scale = OutlierWatch(), settings.observation_scale

    def measure(self, rollout: Rollout) -> dict[str, Moments]:
        measured = self.observations.measure(rollout.obs, rollout.valid)
        if self.rewards:
            measured[RETURN] = self.rewards.measure(rollout.reward, rollout.first, rollout.valid)
        return measured

    def measure_transitions(self, obs: Nest, reward: np.ndarray) -> dict[str, Moments]:
        """In no order, so a return is taken for a discounted sum of independent rewards."""
        measured = self.observations.measure(nests.index(obs, None), np.ones((1, len(reward)), bool))
        if self.rewards:
            horizon = 1 / max(1 - self._gamma**2, 1e-4)
            measured[RETURN] = self.rewards.moments_of(reward * np.sqrt(horizon))
        return measured

    def absorb(self, measured: Mapping[str, Moments]) -> None:
        self._merge([measured], measured.keys())

    @contextlib.contextmanager
    def absorbing(self, statistics: Sequence[Mapping[str, Moments]]) -> Iterator[None]:
        """Around the update on the steps that were measured. After an error nothing has been absorbed.

        Learning should see observations as acting did, so they are absorbed afterwards. Without
        constants to fall back on, the first observations and all rewards have to be absorbed before.
        """
        earlier = self._moments()
        is_due = {path: path == RETURN or not one.samples for path, one in earlier.items()}
        first = {path for path in earlier if self._is_invariant and is_due[path]}
        self._merge(statistics, first)
        try:
            yield
        except BaseException:
            self._set_moments(earlier)
            raise
        self._merge(statistics, earlier.keys() - first)
        for measured in statistics:
            self._watch.see(measured, self._moments())

    def get_weights(self) -> dict[str, np.ndarray]:
        """A scale is in a name, so that weights which were learned with another are told apart."""
        is_scaled = self._scale != 1 and self.observations.is_standardizing
        scale = {f"{PREFIX}observation_scale={self._scale}": np.array(self._scale)} if is_scaled else {}
        return scale | _as_weights(self._moments())

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        weights = self._completed(weights)
        moments = {
            path: Moments(*(np.array(weights[f"{PREFIX}{path}/{field}"]) for field in Moments._fields))
            for path in self._moments()
        }
        self._set_moments(moments)

    def check(self, weights: Mapping[str, np.ndarray]) -> None:
        """Refuse weights that were learned with other preprocessing."""
        ours, theirs = (
            {name: array.shape for name, array in side.items() if name.startswith(PREFIX)}
            for side in (self.get_weights(), self._completed(weights))
        )
        if ours != theirs:
            had, has = (
                dict(sorted(a.items() - b.items())) or "none" for a, b in ((theirs, ours), (ours, theirs))
            )
            raise InputError(
                "The weights were learned with other preprocessing. "
                f"Arrays that only they have: {had}. That only this agent has: {has}."
            )

    def _completed(self, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A missing scale of rewards does not change the policy, so ours stays."""
        own = _as_weights({RETURN: self.rewards.moments}) if self.rewards else {}
        return own | dict(weights)

    def _merge(self, statistics: Sequence[Mapping[str, Moments]], paths: Collection[str]) -> None:
        for measured in statistics:
            own = self._moments()
            self._set_moments({path: own[path].merge(measured[path]) for path in measured if path in paths})

    def _set_moments(self, moments: Mapping[str, Moments]) -> None:
        if self.rewards and RETURN in moments:
            self.rewards.moments = moments[RETURN]
        if observed := {path: one for path, one in moments.items() if path != RETURN}:
            self.observations.set_moments(observed)

    def _moments(self) -> dict[str, Moments]:
        return self.observations.moments | ({RETURN: self.rewards.moments} if self.rewards else {})


def _as_weights(moments: Mapping[str, Moments]) -> dict[str, np.ndarray]:
    return {
        f"{PREFIX}{path}/{field}": np.array(array)
        for path, one in moments.items()
        for field, array in one._asdict().items()
    }
