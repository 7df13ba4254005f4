"""Agents that act and never learn."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from gymnasium.spaces import Box, Discrete

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.agents.acting import ActingAgent
from parl_agents.core.weights import Weights
from parl_agents.data.columns import is_inside
from parl_agents.data.rollout import ActionOutput, PolicyInput
from parl_agents.envs import observations
from parl_agents.errors import InputError
from parl_agents.models.heads import PolicyHead
from parl_agents.preprocessors import actions, sets
from parl_agents.settings.models import ModelSettings


class Fixed(abc.ABC):
    """An agent that acts and never learns. `own` takes its own observation out of its view."""

    def __init__(self, action_space: Any, own: Callable[[Nest], Nest]) -> None:
        self._action_space, self._own = action_space, own
        parameters = PolicyHead(1, action_space, ModelSettings())(paddle.zeros([1, 1])).parameters()
        self.dist_params = nests.map_leaves(lambda leaf: leaf.numpy(), parameters)
        """One row, whose form the zeros in `info` take."""

    def act(self, given: PolicyInput, greedy: bool) -> ActionOutput:
        """Choose actions, with an `info` of zeros in the form of a learner's."""

        def zeros(row: np.ndarray) -> np.ndarray:
            return np.zeros((len(given.first), *row.shape[1:]), np.float32)

        action, state = self._select_action(given._replace(obs=self._own(given.obs)), greedy)
        info = {"dist_params": self.dist_params, "log_prob": np.zeros(1), "value": np.zeros(1)}
        sampled = actions.from_env(self._action_space, action)
        return ActionOutput(action, sampled, state, {} if greedy else nests.map_leaves(zeros, info))

    def initial_state(self, batch: int) -> Nest:
        """Return the recurrent state of `batch` episodes that have not begun."""
        return ()

    def get_weights(self) -> Weights:
        """Return the weights, if it has any."""
        return {}

    def set_weights(self, weights: Weights) -> None:  # noqa: B027 (most have none)
        """Take what `get_weights` gave."""

    @abc.abstractmethod
    def _select_action(self, given: PolicyInput, greedy: bool) -> tuple[Nest, Nest]:
        """Return the actions for the environment, and the next recurrent state."""


class Inactive(Fixed):
    """Takes the continuous action nearest to zero, and the first discrete one that is allowed."""

    def _select_action(self, given: PolicyInput, greedy: bool) -> tuple[Nest, Nest]:
        space = self._action_space
        mask = actions.allowed(space, given.obs, given.action_mask)
        return actions.with_choices(space, spaces.blank(space, len(mask)), mask), ()


class Random(Fixed):
    """Takes any action that is allowed, each as likely as another.

    With a `seed` it has a random stream of its own. Otherwise it follows NumPy's global one.
    """

    def __init__(self, action_space: Any, own: Callable[[Nest], Nest], seed: int | None = None) -> None:
        super().__init__(action_space, own)
        self._generator = None if seed is None else np.random.default_rng(seed)

    def _select_action(self, given: PolicyInput, greedy: bool) -> tuple[Nest, Nest]:
        mask = actions.allowed(self._action_space, given.obs, given.action_mask)
        if (generator := self._generator) is None:
            self._action_space.seed(seed := np.random.randint(2**31))
            generator = np.random.default_rng([seed, 1])
        return actions.at_random(self._action_space, mask, generator), ()


def as_entity_mask(observation_space: Any, action_space: Any, pointer: str) -> Callable[[Nest], Nest]:
    """Return a function that reduces observations to an action mask which also forbids absent entities."""
    masks = sets.find_sets(observation_space)
    entities = sets.EntitySets(observation_space, action_space, masks, sets.pointed_set(masks, pointer))
    if not isinstance(action_space, Discrete) or entities.other_actions < 0:
        raise InputError(
            f"pointer={pointer} needs a Discrete action with a value for each entity, not {action_space}. "
            "Leave it out."
        )
    return lambda obs: {
        spaces.MASK_KEY: entities.among_present(obs, actions.allowed(action_space, obs, None))
    }


class Scripted(Fixed):
    """Calls a function that maps one observation and its action mask to one action, and checks that."""

    def __init__(
        self, action_space: Any, own: Callable[[Nest], Nest], script: Callable[[Nest, Any], Nest]
    ) -> None:
        super().__init__(action_space, own)
        self._script, self._casts = script, nests.map_leaves(_cast_to, spaces.as_nest(action_space))

    def _select_action(self, given: PolicyInput, greedy: bool) -> tuple[Nest, Nest]:
        space, batch = self._action_space, len(given.first)
        chosen, mask = spaces.blank(space, batch), actions.allowed(space, given.obs, given.action_mask)
        for i in range(batch) if given.present is None else np.flatnonzero(given.present):
            obs = nests.map_leaves(lambda leaf, i=i: leaf[i].copy(), given.obs)  # The function may change it.
            action = self._script(obs, mask[i].copy())
            try:
                nests.map_leaves(
                    lambda rows, cast, part, i=i: rows.__setitem__(i, cast(part)), chosen, self._casts, action
                )
            except (KeyError, IndexError, TypeError, ValueError):
                raise InputError(
                    f"The function chose {action!r}, which is not in {space}. Let it return one action of "
                    "that space, clipped to any bounds."
                ) from None
        asked = slice(None) if given.present is None else given.present
        if not _are_allowed(space, chosen, mask)[asked].all():
            raise InputError(
                "The function chose an action that its mask forbids. Give it a parameter action_mask, and "
                "choose among the actions that the mask allows."
            )
        return chosen, ()


def _cast_to(space: Any) -> Callable[[Any], np.ndarray]:
    """Return a function that gives a value the shape and dtype of a simple space, or raises `ValueError`.

    It clips a value that is a little outside the bounds. One number stands for all entries.
    """
    is_near = is_inside(space)

    def cast(value: Any) -> np.ndarray:
        given = np.asarray(value)
        given = given.reshape(space.shape) if given.ndim else np.broadcast_to(given, space.shape)
        if not (is_near(given) & np.isfinite(given)).all():
            raise ValueError
        given = given.clip(space.low, space.high) if isinstance(space, Box) else given
        if space.dtype.kind != "f" and (given % 1).any():
            raise ValueError
        return given.astype(space.dtype)

    return cast


def _are_allowed(space: Any, action: Nest, mask: np.ndarray) -> np.ndarray:
    start, found = 0, np.ones(len(mask), bool)
    for part, x in zip(nests.leaves(spaces.as_nest(space)), nests.leaves(action), strict=True):
        for k, size in enumerate(spaces.choices(part)):
            found &= mask[np.arange(len(mask)), start + (x - part.start).reshape(len(mask), -1)[:, k]]
            start += size
    return found


class Frozen(Fixed):
    """A policy that was trained earlier. If its critic was central, it `is_wrapped` in a view."""

    def __init__(self, own: Callable[[Nest], Nest], policy: ActingAgent, is_wrapped: bool) -> None:
        super().__init__(policy.action_space, own)
        self._policy, self._is_wrapped = policy, is_wrapped

    def initial_state(self, batch: int) -> Nest:
        return self._policy.initial_state(batch)

    def get_weights(self) -> Weights:
        return self._policy.get_weights()

    def set_weights(self, weights: Weights) -> None:
        self._policy.set_weights(weights)

    def _select_action(self, given: PolicyInput, greedy: bool) -> tuple[Nest, Nest]:
        obs = given.obs
        if self._is_wrapped:
            blank = spaces.blank(self._policy.observation_space, len(given.first))
            obs = (
                blank | {observations.OWN: obs} | {key: obs[key] for key in blank.keys() & {spaces.MASK_KEY}}
            )
        seen = self._policy.policy_input(obs, given.state, given.first, given.action_mask)
        step = self._policy.step_function(greedy, value=False)(seen)
        return step.action, step.state
