"""What goes into a step of acting and comes out of it, and what actors hand to the learner."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest

BONUS = "bonus"
"""The extra, and the field of a replay buffer, that holds each step's exploration bonus."""
COST = "cost"
"""The extra, and the field of a replay buffer, that holds each step's cost for each key of `cost_limits`."""
EXPLORED = "explored"
"""The extra, and the field of a replay buffer, that marks the steps whose action was not the greedy one."""
_TIME_MAJOR = (
    "obs",
    "first",
    "action",
    "reward",
    "terminated",
    "truncated",
    "valid",
    "extras",
    "action_mask",
    "task",
)
_FINAL = ("final_obs", "final_state", "final_mask")
_STATES = ("state", "last_state", "origin")
_Function = Callable[[Any], Any]


@dataclass(frozen=True)
class Rollout:
    """T steps of B environments, time-major: arrays outside an algorithm, tensors inside it.

    `terminated` zeroes the bootstrap; `terminated or truncated` cuts the trace. Environments reset
    in the same step, so after either, the next row of `obs` already belongs to the next episode.
    """

    obs: Nest
    """[T+1, B, ...]: raw from an actor, and normalised in a loss. The last row only bootstraps."""
    first: Any
    """[T+1, B]: this observation opens an episode."""
    action: Nest
    """[T, B, ...], as sampled: flat, counted from zero, not clipped."""
    reward: Any
    """[T, B]: after `clip_rewards`, and in a loss also after `scale_rewards`."""
    terminated: Any
    """[T, B]: the step reached a terminal state."""
    truncated: Any
    """[T, B]: the episode was cut off at this step, as by a time limit."""
    valid: Any
    """[T, B]: false for padding, and for an agent that is absent."""
    extras: dict[str, Nest]
    """[T, B, ...]: the acting policy's `log_prob`, `dist_params` and, if the algorithm asks, `value`."""
    state: Nest = ()
    """[B, ...]: the recurrent state before the first step."""
    action_mask: Any = None
    """[T+1, B, options], if the environment has masks."""
    final_obs: Nest = None
    """[N, ...]: the true last observations of the N truncated steps, in `nonzero(truncated)` order."""
    final_state: Nest = None
    """[N, ...]: the recurrent state before each of those."""
    version: int = 0
    """How many updates the acting weights had seen."""
    is_current: bool = False
    """The weights that acted are still the learner's."""
    last_state: Nest = ()
    """[B, ...]: the recurrent state after the last step."""
    final_mask: Any = None
    """[N, options]: the action masks that go with `final_obs`."""
    origin: Any = None
    """[B, 2]: a name for each column, and its steps so far. By them a rollout finds the one before."""
    task: Any = None
    """[T, B]: the number of each step's task, if there are several."""

    def select(self, steps: _Function, state: _Function, finals: _Function | None) -> Rollout:
        """Apply a function to the time-major arrays, one to the state, and one to the final rows."""
        changed = {name: nests.map_leaves(steps, getattr(self, name)) for name in _TIME_MAJOR}
        for name in _FINAL:
            changed[name] = nests.map_leaves(finals, getattr(self, name)) if finals else None
        changed |= {name: nests.map_leaves(state, getattr(self, name)) for name in _STATES}
        return dataclasses.replace(self, **changed)

    @staticmethod
    def join(rollouts: Sequence[Rollout]) -> Rollout:
        """Put rollouts of arrays side by side, padding the shorter ones."""
        if len(rollouts) == 1:
            return rollouts[0]
        length = max(len(rollout.reward) for rollout in rollouts)
        rollouts = [rollout.padded(length) for rollout in rollouts]
        joined = {
            name: nests.concatenate([getattr(rollout, name) for rollout in rollouts], axis=1)
            for name in _TIME_MAJOR
        }
        if cut := [rollout for rollout in rollouts if rollout.final_obs is not None]:
            order = np.argsort(
                np.concatenate([np.nonzero(rollout.truncated)[0] for rollout in cut]), kind="stable"
            )
            for name in _FINAL:
                joined[name] = nests.index(
                    nests.concatenate([getattr(rollout, name) for rollout in cut]), order
                )
        return Rollout(
            **joined,
            **{name: nests.concatenate([getattr(rollout, name) for rollout in rollouts]) for name in _STATES},
            version=min(rollout.version for rollout in rollouts),
        )

    def padded(self, length: int) -> Rollout:
        """Return the rollout with steps that are not valid added, up to `length`."""
        if not (missing := length - len(self.reward)):
            return self

        def pad(array: np.ndarray) -> np.ndarray:
            widths = [(0, missing)] + [(0, 0)] * (array.ndim - 1)
            is_flag = array.dtype == bool and array.ndim == 2
            return np.pad(array, widths) if is_flag else np.pad(array, widths, "edge")

        return dataclasses.replace(
            self, **{name: nests.map_leaves(pad, getattr(self, name)) for name in _TIME_MAJOR}
        )


def final_rows(truncated: np.ndarray) -> np.ndarray:
    """Return each truncated step's row in `final_obs`, and -1 for the others, as [T, B]."""
    return np.where(truncated, np.cumsum(truncated).reshape(truncated.shape) - 1, -1)


@dataclass(frozen=True)
class Episode:
    """A finished episode. On Atari, that is a whole game."""

    score: float
    """The sum of the raw rewards. With several agents, the mean over the learners that took part."""
    length: int
    scores: Mapping[str, float] = field(default_factory=dict)
    """With several agents, the return of each."""
    info: Mapping[str, float] = field(default_factory=dict)
    """The metrics in its last `info`: the keys in `log_info`, and `is_success`."""
    outcome: int | None = None
    """In a turn-based game: 1 if the learner's return beat all others, -1 if one beat it, and else 0."""
    opponent: int | None = None
    """In self-play, the number of the earlier policy that it was played against throughout."""
    task: str | None = None
    """The name of its task, if there are several."""
    costs: Mapping[str, float] = field(default_factory=dict)
    """The sum over its steps for each key of `cost_limits`."""


class Trial(NamedTuple):
    """Two returns in evolution strategies: with the noise of `seed` added to the weights, and subtracted."""

    seed: int
    plus: float
    minus: float


@dataclass(frozen=True)
class Experience:
    """What one round of acting gave."""

    steps: int
    """The number of environment steps that it took, over all parallel environments."""
    episodes: list[Episode]
    """Those that ended in it, oldest first."""
    lag: float = 0.0
    """By how many updates the acting weights trailed the learner's, on average."""
    rollouts: list[Rollout] = field(default_factory=list)
    """One for each actor that contributed, with raw observations, as arrays."""
    batches: list[Any] = field(default_factory=list)
    """What a family's source gives in place of rollouts, such as gradients or minibatches."""
    statistics: list[dict[str, Any]] = field(default_factory=list)
    """The moments of what each actor saw, for the normalisers."""
    by_policy: dict[str, Experience] = field(default_factory=dict)
    """With several agents, the three lists above stand here, for each policy."""
    warnings: list[str] = field(default_factory=list)
    """About the environment, from an actor in another process."""

    def parts(self) -> dict[str, Experience]:
        """Return each policy's experience. A lone agent's policy has the name `""`."""
        return self.by_policy or {"": self}

    def with_parts(self, fields: Callable[[str, Experience], dict[str, Any]]) -> Experience:
        """Return a copy in which each policy's part has the values that `fields(name, part)` gives."""
        parts = {name: dataclasses.replace(one, **fields(name, one)) for name, one in self.parts().items()}
        return dataclasses.replace(self, by_policy=parts) if self.by_policy else parts[""]

    @staticmethod
    def join(parts: Sequence[Experience]) -> Experience:
        """Join the experience of several actors."""
        lists = ("episodes", "rollouts", "batches", "statistics")
        joined: dict[str, Any] = {
            name: [item for part in parts for item in getattr(part, name)] for name in lists
        }
        lag = sum(part.lag for part in parts) / len(parts)
        by_policy = {
            name: Experience.join([part.by_policy[name] for part in parts]) for name in parts[0].by_policy
        }
        return Experience(steps=sum(part.steps for part in parts), lag=lag, by_policy=by_policy, **joined)


class Step(NamedTuple):
    """What `act` gives for a batch. With several agents, each field is a dict by agent."""

    action: Nest
    """Ready for `env.step`."""
    state: Nest
    """The recurrent state to pass to the next call."""
    info: dict[str, Nest]
    """What the model shows. Unless greedy, also `value`, `dist_params`, `sampled_action`, `log_prob`."""


class PolicyInput(NamedTuple):
    """One agent's checked inputs, for a batch."""

    obs: Nest
    first: np.ndarray
    state: Nest
    action_mask: np.ndarray | None
    present: np.ndarray | None = None
    """None if it is in every row."""


class ActionOutput(NamedTuple):
    """What one agent chose, for a batch."""

    action: Nest
    """Ready for `env.step`."""
    sampled: Nest
    """Flat, counted from zero, and not clipped."""
    state: Nest
    info: dict[str, Nest]

    def as_step(self, greedy: bool) -> Step:
        """Convert it to what `act` returns."""
        return Step(
            self.action, self.state, self.info if greedy else self.info | {"sampled_action": self.sampled}
        )
