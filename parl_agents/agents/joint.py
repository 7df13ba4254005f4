"""A team whose policies act apart, and learn together."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents._references import resolved
from parl_agents.agents.replay import ReplayLoop
from parl_agents.agents.team import Roster, TeamAgent
from parl_agents.algorithms.learner import LossOutput, means
from parl_agents.algorithms.off_policy import Joint
from parl_agents.core.weights import Weights
from parl_agents.data.joint import JointView, by_member
from parl_agents.data.replay_buffer import ReplayBuffer, SequenceBuffer
from parl_agents.data.rollout import Experience, Rollout
from parl_agents.data.transitions import SequenceBatch
from parl_agents.models.heads import middle_and_radius
from parl_agents.models.joint import JointModel
from parl_agents.preprocessors.moments import Moments
from parl_agents.preprocessors.rewards import Extremes, RewardScaler


class JointAgent(TeamAgent):
    """A team whose `learner`, of the class `kind`, updates all policies from one buffer."""

    def __init__(self, roster: Roster, kind: type[Joint[Any]], settings: Mapping[str, Any]) -> None:
        super().__init__(roster)
        trained = roster.trained
        self._trained, names = dict(trained), list(self.policies)
        self._each = [self.policies[policy] for policy in trained.values()]
        self._view = JointView(self.observation_space, self.action_space, list(trained), self._views)
        views, actions = self._view.view_spaces, self._view.action_spaces
        central = Dict(
            [("state", self._view.state(views)), ("present", self._view.observation_space["present"])]
        )
        model = JointModel(
            [one.alg.model for one in self.policies.values()], list(map(names.index, trained.values()))
        )
        self.learner = kind(model, central, actions, **settings)
        self.alg.include(self.learner)

    @functools.cached_property
    def buffer(self) -> ReplayBuffer:
        """The replay buffer, whose rows hold the steps of all agents."""
        given = self._view.observation_space, self._view.action_space, self.learner.settings
        fields = self._view.forms | self.learner.buffer_fields()
        if nests.leaves(state := tuple(one.state_form for one in self._each)):
            return SequenceBuffer(*given, state, more=fields)
        return ReplayBuffer(*given, more=fields)

    @property
    def family(self) -> Any:
        return resolved(self.learner.family)()

    @property
    def buffers(self) -> list[ReplayBuffer]:
        return [self.buffer]

    def update(self, experience: Experience) -> dict[str, float]:
        learner = self.learner
        with contextlib.ExitStack() as stack:
            for name, policy in self.policies.items():
                stack.enter_context(policy.preprocessing.absorbing(experience.by_policy[name].statistics))
            stack.enter_context(learner.updating())
            learner.steps = self._each[0].alg.steps
            loop = ReplayLoop(learner, self.buffer, self._preprocessed, self._reward_scaler())
            outputs: list[LossOutput] = []
            for batch in loop.batches([self._view.join(one) for one in self._by_agent(experience)], outputs):
                outputs += learner.update(batch)
        for policy in self.policies.values():
            policy.alg.steps = learner.steps
        return means(outputs) | {"gradient_updates": learner.updates}

    def get_state(self) -> Weights:
        return self.learner.get_state()

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.learner.set_state(state)

    def _parts(self) -> Iterator[tuple[str, Any]]:
        yield from super()._parts()
        yield "central/", self.learner.model.central

    def _by_agent(self, experience: Experience) -> Iterator[Sequence[Rollout]]:
        """Yield, for each actor, the rollout of each agent."""
        policies = list(self._trained.values())
        for joined in zip(*(experience.by_policy[name].rollouts for name in self.policies), strict=True):
            pairs = zip(self.policies, joined, strict=True)
            members = {name: iter(by_member(one, policies.count(name))) for name, one in pairs}
            yield [next(members[name]) for name in policies]

    def _reward_scaler(self) -> RewardScaler | None:
        """Return one scaler for all agents, so that their rewards keep their proportions."""
        if not (
            each := [one.preprocessing.rewards for one in self.policies.values() if one.preprocessing.rewards]
        ):
            return None
        scaler = copy.copy(each[0])
        scaler.moments = functools.reduce(Moments.merge, [one.moments for one in each])
        # A reward that the whole team gets counts once.
        scaler.extremes = Extremes(np.max([one.extremes.largest for one in each], 0))
        return scaler

    def _preprocessed(self, batch: Any) -> Any:
        if isinstance(batch, SequenceBatch):
            steps = batch.transitions._replace(action=self._actions(batch.transitions.action))
            return batch._replace(obs=self._inputs(batch.obs), transitions=steps)
        obs, next_obs = self._inputs(batch.obs), self._inputs(batch.next_obs)
        return batch._replace(obs=obs, action=self._actions(batch.action), next_obs=next_obs)

    def _inputs(self, obs: Nest) -> Nest:
        obs = self._view.restored(obs)
        views = tuple(
            one.preprocessing.observations(view) for one, view in zip(self._each, obs["views"], strict=True)
        )
        return {
            "views": self._view.private(views),
            "masks": obs["masks"],
            "first": tuple(obs["first"][..., k] != 0 for k in range(len(views))),
            "central": {"state": self._view.state(views), "present": obs["present"].astype(np.float32)},
        }

    def _actions(self, joint: np.ndarray) -> tuple[np.ndarray, ...]:
        actions = self._view.split(joint)
        for k, space in enumerate(self.learner.action_space):
            if not spaces.options(space):
                middle, radius = middle_and_radius(space)
                actions[k] = (actions[k] - middle) / radius
        return tuple(actions)
