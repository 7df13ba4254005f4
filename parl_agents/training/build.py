"""From a config to the three layers. Paddle loads here, after the input has been checked."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gymnasium.spaces import Dict

from parl_agents import _spaces as spaces
from parl_agents.config import policy_mapping
from parl_agents.config.config import Config
from parl_agents.config.trust import Trust
from parl_agents.envs.observations import Views
from parl_agents.envs.vector import SOLO
from parl_agents.errors import InputError
from parl_agents.preprocessors import frames
from parl_agents.settings.base import without_private
from parl_agents.storage.stored_run import stored_config

if TYPE_CHECKING:
    from parl_agents.agents import TeamAgent
    from parl_agents.agents.acting import ActingAgent
    from parl_agents.agents.base import LearningAgent
    from parl_agents.agents.fixed import Fixed


@dataclass(frozen=True)
class AgentFactory:
    """Makes a run's agent with new weights, in the learner or in an actor."""

    config: Config
    model: Callable[..., Any] | None
    observation_space: Any
    action_space: Any
    frozen: Mapping[str, AgentFactory] = field(default_factory=dict)
    """By frozen agent, what makes its one policy."""
    scripts: policy_mapping.Scripts = None
    masked_agents: Sequence[str] = ()
    """Those that were given an action mask in `info` while they learned."""
    substitutes: Mapping[str, Any] = field(default_factory=dict)
    """Roles as in `fixed_agents`, which take the place of those that the agents had in training."""
    takes_turns: bool = False

    def __call__(self) -> LearningAgent:
        agent = self._team() if self.config.team else self.policy()
        for name in agent.policy_of.keys() & self.masked_agents:
            agent.policies[agent.policy_of[name]].expects_mask = True
        agent.config = self.config
        return agent

    def models(self) -> list[Any]:
        """Return the networks of a new agent."""
        return [policy.alg.model for policy in self().policies.values()]

    def describe(self) -> dict[str, Any]:
        """Return what a checkpoint needs beside the config to make the agent again, as JSON values."""
        described = {
            name: spaces.to_json(getattr(self, name)) for name in ("observation_space", "action_space")
        }
        frozen = {
            name: one.describe() | {"config": without_private(one.config.flat())}
            for name, one in self.frozen.items()
        }
        trained: dict[str, Any] = {
            "masked_agents": list(self.masked_agents),
            "critic_only": self.config.critic_only,
        }
        trained |= {"takes_turns": True} if self.takes_turns else {}
        trained |= {"tasks": list(self.config.tasks)} if self.config.tasks else {}
        return described | trained | ({"frozen": frozen} if frozen else {})

    @staticmethod
    def from_description(
        described: Mapping[str, Any],
        config: Config,
        model: Any = None,
        scripts: policy_mapping.Scripts = None,
    ) -> AgentFactory:
        """Make the factory again from what `describe` gave, and from the run's config."""
        config, trust = dataclasses.replace(config, tasks=tuple(described.get("tasks", ()))), config.trust
        trust.check(*type(config.learner).model_fields)  # A schedule or an optimiser may be code.
        frozen = {
            name: AgentFactory.from_description(
                one, stored_config(one["config"], trust.folder, trust.is_given)
            )
            for name, one in described.get("frozen", {}).items()
        }
        both = (spaces.from_json(described[name]) for name in ("observation_space", "action_space"))
        masked = described["masked_agents"]
        factory = AgentFactory(
            config, config.find_model(model), next(both), next(both), frozen, scripts, masked
        )
        return dataclasses.replace(factory, takes_turns="takes_turns" in described)

    def of_member(self, agent: str) -> AgentFactory:
        """Return the factory of the policy of one agent of several."""
        config, views = self.config, Views(self.observation_space, self.config.environment)
        network = config.network
        if views.is_wrapped and (config.critic_only or config.environment.central_critic):
            hidden = views.critic_only(agent, config.critic_only)
            network = network.model_copy(update={"critic_only": hidden})
        config = dataclasses.replace(config, team=None, network=network)
        return AgentFactory(config, self.model, self.observation_space[agent], self.action_space[agent])

    def policy(self) -> ActingAgent:
        """Make the agent of a single policy."""
        config = self.config
        agent = config.recipe.family.make_policy(
            config, self._model(), self.observation_space, self.action_space
        )
        if frames.changes_images(config.environment) and (config.environment.frame_stack or 1) == 1:
            agent.resize = frames.preprocessor(config.environment)
        return agent

    def _team(self) -> TeamAgent:
        from parl_agents.agents.self_play import OpponentPool, SelfPlayAgent
        from parl_agents.agents.team import Roster

        s, both = self.config.team, (self.observation_space, self.action_space)
        assert s is not None
        trained = policy_mapping.assign(s, *both)
        members = {policy: agent for agent, policy in trained.items()}

        def make_policies() -> dict[str, ActingAgent]:
            return {policy: self.of_member(agent).policy() for policy, agent in members.items()}

        policies, roles = make_policies(), {**s.fixed_agents, **self.substitutes}
        fixed = {agent: self.fixed(agent, role) for agent, role in roles.items()}
        roster = Roster(
            policies, trained, fixed, Views(self.observation_space, self.config.environment), *both
        )
        if not self.takes_turns:
            return self.config.recipe.family.make_team(self.config, roster)
        has_pool = s.opponent_pool and s.pool_share and len(trained.keys() - fixed.keys()) > 1
        pool = OpponentPool(policies, make_policies(), s.opponent_pool, s.pool_share) if has_pool else None
        return SelfPlayAgent(roster, pool)

    def fixed(self, agent: str, role: Any) -> Fixed:
        """Make an agent that plays this `role` and does not learn. A frozen one still lacks its weights."""
        from parl_agents.agents import fixed

        views = Views(self.observation_space, self.config.environment)
        if agent in self.frozen:
            earlier = self.frozen[agent]
            (policy := earlier.policy()).eval()
            return fixed.Frozen(views.own, policy, earlier.config.environment.central_critic)
        if not policy_mapping.is_script(role):
            kind = fixed.Random if role == policy_mapping.RANDOM else fixed.Inactive
            seen, acted = self.observation_space[agent], self.action_space[agent]
            if pointer := getattr(self.config.network, "pointer", None):
                with contextlib.suppress(InputError):  # It need not have the learners' set of entities.
                    return kind(acted, fixed.as_entity_mask(seen, acted, pointer))
            return kind(acted, views.own)
        is_given = agent in map(str, self.scripts or ())
        script = _Script(agent, role, self.scripts, Trust() if is_given else self.config.trust)
        return fixed.Scripted(self.action_space[agent], views.own, script)

    def _model(self) -> Any:
        from parl_agents.models import ActorCritic

        both = self.observation_space, self.action_space
        factory = self.model or self.config.recipe.algorithm.model_class
        if factory is None:
            raise InputError(f"{self.config.algorithm} has no model_class. Give it one, or pass a model.")
        if self.model is None and self.config.recipe.model_settings:
            return factory(*both, **self.config.network.model_dump())
        try:
            inspect.signature(factory).bind(*both)
        except TypeError as error:
            raise InputError(
                f"A model's factory must take (observation_space, action_space): {error}."
            ) from None
        model = factory(*both)
        return ActorCritic(*model) if isinstance(model, tuple) and len(model) == 2 else model


class Spaces(NamedTuple):
    """The two spaces of an agent or of an environment."""

    observation_space: Any
    action_space: Any


def spaces_on(agent: LearningAgent, environment: Any) -> Spaces:
    """Return the spaces that an agent has in an environment, whose sets may have other sizes."""
    found = spaces.as_nest(environment.observation_space)
    if SOLO in agent.policies:
        return Spaces(*agent.policies[SOLO].sets.spaces_for(found, 0))
    observed, acted = dict(agent.observation_space), dict(agent.action_space)
    for name in agent.policy_of.keys() & set(environment.agents):
        if (sets := agent.policies[agent.policy_of[name]].sets).masks:
            observed[name], acted[name] = sets.spaces_for(found[name], 0)
    return Spaces(Dict(list(observed.items())), Dict(list(acted.items())))


@dataclass
class _Script:
    """A script that is imported only when it first acts, so that loading a run imports none."""

    agent: str
    reference: str
    given: policy_mapping.Scripts
    trust: Trust

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        self.trust.check(f"fixed_agents.{self.agent}")
        return policy_mapping.with_mask(policy_mapping.find_script(self.agent, self.reference, self.given))

    def __call__(self, obs: Any, mask: Any) -> Any:
        return self._function(obs, mask)
