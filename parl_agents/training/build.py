"""From a config to the three layers. Paddle loads here, after the input has been checked."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from parl_agents import _spaces as spaces
from parl_agents.config import policy_mapping
from parl_agents.config.config import Config
from parl_agents.envs import pixels
from parl_agents.envs.views import Views
from parl_agents.errors import InputError

if TYPE_CHECKING:
    from parl_agents.agents import TeamAgent
    from parl_agents.agents.acting import ActingAgent
    from parl_agents.agents.fixed import Fixed
    from parl_agents.agents.interface import LearningAgent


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

    def __call__(self) -> LearningAgent:
        return self._team() if self.config.team else self.policy()

    def describe(self) -> dict[str, Any]:
        """What a checkpoint needs beside the config to make the agent again, as JSON values."""
        described = {
            name: spaces.to_json(getattr(self, name)) for name in ("observation_space", "action_space")
        }
        frozen = {name: one.describe() | {"config": one.config.flat()} for name, one in self.frozen.items()}
        return described | ({"frozen": frozen} if frozen else {})

    @staticmethod
    def from_description(
        described: Mapping[str, Any],
        config: Config,
        model: Any = None,
        scripts: policy_mapping.Scripts = None,
    ) -> AgentFactory:
        frozen = {
            name: AgentFactory.from_description(one, Config.parse(one["config"]))
            for name, one in described.get("frozen", {}).items()
        }
        both = (spaces.from_json(described[name]) for name in ("observation_space", "action_space"))
        return AgentFactory(config, config.find_model(model), next(both), next(both), frozen, scripts)

    def of_member(self, agent: str) -> AgentFactory:
        """What makes the policy of one agent of several."""
        config, views = self.config, Views(self.observation_space, self.config.environment)
        network = config.network
        if views.critic_only:
            network = network.model_copy(update={"critic_only": views.critic_only})
        config = dataclasses.replace(config, team=None, network=network)
        return AgentFactory(config, self.model, self.observation_space[agent], self.action_space[agent])

    def policy(self) -> ActingAgent:
        from parl_agents.agents import PolicyAgent, ReplayAgent

        config = self.config
        algorithm = config.recipe.algorithm(self._model(), **dict(config.learner))
        kind = algorithm.agent_class or (ReplayAgent if config.replay else PolicyAgent)
        stack = {"frame_stack": config.environment.frame_stack or 1} if config.replay else {}
        agent = kind(algorithm, self.observation_space, self.action_space, **stack, **dict(config.agent))
        if pixels.changes_images(config.environment) and (config.environment.frame_stack or 1) == 1:
            agent.resize = pixels.preprocessor(config.environment)
        return agent

    def _team(self) -> TeamAgent:
        from parl_agents.agents import TeamAgent

        assert self.config.team is not None
        views = Views(self.observation_space, self.config.environment)
        policy_of = policy_mapping.assign(self.config.team, self.observation_space, self.action_space)
        members = {policy: agent for agent, policy in policy_of.items()}
        policies = {policy: self.of_member(agent).policy() for policy, agent in members.items()}
        fixed = {
            agent: self._fixed(agent, role, views) for agent, role in self.config.team.fixed_agents.items()
        }
        return TeamAgent(policies, policy_of, fixed, views, self.observation_space, self.action_space)

    def _fixed(self, agent: str, role: Any, views: Views) -> Fixed:
        from parl_agents.agents import fixed

        if agent in self.frozen:
            earlier = self.frozen[agent]
            return fixed.Frozen(views.own, earlier.policy(), earlier.config.environment.central_critic)
        if role == policy_mapping.INACTIVE:
            return fixed.Inactive(self.action_space[agent], views.own)
        # Found only when it first acts, so that loading a run imports no script.
        script = functools.cache(lambda: policy_mapping.find_script(agent, role, self.scripts))
        return fixed.Scripted(self.action_space[agent], views.own, lambda obs: script()(obs))

    def _model(self) -> Any:
        from parl_agents.models import ActorCritic

        both = self.observation_space, self.action_space
        factory = self.model or self.config.recipe.algorithm.model_class
        if factory is None:
            raise InputError(f"{self.config.algorithm} names no model_class. Give it one, or pass a model.")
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


def choose_device(device: str) -> None:
    """Make the learner's device Paddle's current one."""
    import paddle

    has_gpu = paddle.device.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
    if device == "gpu" and not has_gpu:
        raise InputError("device=gpu needs a GPU and the paddlepaddle-gpu build. Set device=cpu.")
    paddle.set_device("gpu" if has_gpu and device != "cpu" else "cpu")
