"""Exploration bonuses: rewards for new states, which the learner adds to the environment's."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents import schedules
from parl_agents.algorithms.state import Unsavable, ValueEncoder, under
from parl_agents.backend.python_values import is_fixed
from parl_agents.data.rollout import BONUS, Rollout
from parl_agents.errors import InputError
from parl_agents.preprocessors.cells import Cells, mixed
from parl_agents.preprocessors.moments import Moments
from parl_agents.preprocessors.rewards import TYPICAL_RETURN

_TABLE = 2**18
_RECENT_STEPS = 20_000
"""The mean bonus, by which bonuses are divided, is over about this many steps."""


class Bonus:
    """The base of exploration bonuses. A subclass defines `__call__`, and may keep state in attributes."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def __call__(self, rollout: Rollout) -> np.ndarray:
        """Return the bonus of each step, as [T, B] in any unit. `rollout` holds arrays, with raw `obs`."""
        raise InputError(f"{type(self).__name__} needs a method __call__(rollout).")

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the attributes for a checkpoint. Override this and `set_state` if they include layers."""
        state, encoder = {}, ValueEncoder(vars(self))
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                state[name] = value
            elif isinstance(value, (int, float, str)) or not is_fixed(value):
                try:
                    text = json.dumps(encoder.encode(value, name, set()))
                except Unsavable as error:
                    raise InputError(
                        f"{type(self).__name__}.{error}, so a resumed run would lose it. Use numbers, "
                        "arrays, lists, sets and dicts, or define get_state and set_state."
                    ) from None
                state[f"json:{name}"] = np.frombuffer(text.encode(), np.uint8)
        return state

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Restore what `get_state` returned."""
        encoder = ValueEncoder(vars(self))
        for name, text in under(state, "json:").items():
            setattr(self, name, encoder.decode(json.loads(text.tobytes()), name, True))
        vars(self).update({name: array.copy() for name, array in state.items() if name.isidentifier()})


class EpisodicBonus(Bonus):
    """Pays 1 for a step that reaches a cell for the first time in its episode."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__(observation_space, action_space)
        self._cells = Cells(observation_space)
        self._seen = np.zeros(_TABLE, np.uint64)
        """Hashes of an episode with one of its cells, each at a place that it determines."""
        self._episodes: dict[int, int] = {}
        """The episodes so far, by the name of a rollout's column."""

    def __call__(self, rollout: Rollout) -> np.ndarray:
        names, valid = rollout.origin[:, 0].tolist(), rollout.valid
        episodes = rollout.first[1:].cumsum(0) + [self._episodes.get(name, 0) for name in names]
        self._episodes.update(zip(names, episodes[-1].tolist(), strict=True))
        bonus = np.zeros(valid.shape)
        if valid.any():
            cells = self._cells(nests.map_leaves(lambda leaf: leaf[1:][valid], rollout.obs))
            visits = mixed(cells + mixed(mixed(rollout.origin[:, 0]) + episodes.astype(np.uint64))[valid])
            is_new = np.zeros(len(visits), bool)
            is_new[np.unique(visits, return_index=True)[1]] = True
            is_new &= self._seen[visits % _TABLE] != visits
            self._seen[visits % _TABLE] = visits
            bonus[tuple(np.argwhere(valid)[is_new].T)] = self._worth(cells[is_new])
        return bonus * ~rollout.first[1:]  # The step did not lead to the next episode's first observation.

    def _worth(self, cells: np.ndarray) -> np.ndarray:
        """Return the bonus for the first visits of these cells."""
        return np.ones(len(cells))

    def get_state(self) -> dict[str, np.ndarray]:
        own = {"seen": self._seen, "episodes": np.array(list(self._episodes.items()), np.int64)}
        return own | self._cells.moments._asdict()

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._seen, self._episodes = state["seen"].copy(), dict(state["episodes"].tolist())
        self._cells.moments = Moments(*(state[field] for field in Moments._fields))


class CountBonus(EpisodicBonus):
    """Pays 1 / √N for a cell's first visit in an episode, where N episodes have reached it so far.

    The episodic factor keeps an agent moving in levels that are new each time, and the count leads it to
    what it has rarely seen in a fixed one (Henaff et al., 2023).
    """

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__(observation_space, action_space)
        self._counts = np.zeros(_TABLE, np.float32)

    def _worth(self, cells: np.ndarray) -> np.ndarray:
        np.add.at(self._counts, cells % _TABLE, 1)
        return self._counts[cells % _TABLE] ** -0.5

    def get_state(self) -> dict[str, np.ndarray]:
        return super().get_state() | {"counts": self._counts}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        self._counts = state["counts"].copy()


_METHODS = {True: CountBonus, "counts": CountBonus, "episodic": EpisodicBonus}


class IntrinsicReward:
    """Puts a `Bonus` into rollouts, in the units of scaled rewards. `settings` are the algorithm's.

    At first the discounted sum of bonuses is about `intrinsic_coeff` times a typical scaled return. That
    falls linearly to 0, so that the last updates go by the environment's rewards alone.
    """

    def __init__(self, settings: Any, observation_space: Any, action_space: Any) -> None:
        given = settings.intrinsic_reward
        kind = _METHODS.get(given) or schedules.function_of("intrinsic_reward", given)
        if not (isinstance(kind, type) and issubclass(kind, Bonus)):
            raise InputError(f"intrinsic_reward must be true, or a subclass of agents.Bonus, not {kind!r}.")
        self.bonus = kind(observation_space, action_space)
        self._weight = settings.intrinsic_coeff * TYPICAL_RETURN * max(1 - settings.gamma, 1e-3)
        self.steps, self.mean = 0, 0.0
        """The steps so far, and the mean absolute bonus of the recent ones."""

    def added(self, rollout: Rollout, progress: float) -> Rollout:
        """Return the rollout with each step's weighted bonus among its extras."""
        bonus = np.asarray(given := self.bonus(rollout), float)
        if bonus.shape != rollout.valid.shape or not np.isfinite(bonus[rollout.valid]).all():
            found = f"an array {bonus.shape}, from {bonus.min()} to {bonus.max()}" if bonus.ndim else given
            raise InputError(
                f"{type(self.bonus).__name__} needs a finite number for each step: {rollout.valid.shape}. "
                f"It returned {found}."
            )
        bonus, steps = np.where(rollout.valid, bonus, 0), int(rollout.valid.sum())
        self.steps += steps
        self.mean += (np.abs(bonus).sum() - steps * self.mean) / max(1, steps, min(self.steps, _RECENT_STEPS))
        weighted = (bonus * self._weight / (self.mean or 1)).clip(-1, 1) * max(0.0, 1 - progress)
        return dataclasses.replace(rollout, extras=rollout.extras | {BONUS: weighted.astype(np.float32)})

    def get_state(self) -> dict[str, np.ndarray]:
        """Return all that a resumed run needs."""
        own = {f"bonus/{name}": np.array(array) for name, array in self.bonus.get_state().items()}
        return own | {"steps": np.array(self.steps), "mean": np.array(self.mean)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Restore what `get_state` returned."""
        self.steps, self.mean = int(state["steps"]), float(state["mean"])
        self.bonus.set_state(under(state, "bonus/"))
