"""From a config to the three layers. Paddle loads here, after the input has been checked."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from parl_agents._references import resolve
from parl_agents.envs import pixels
from parl_agents.errors import InputError
from parl_agents.training import recipes
from parl_agents.training.config import Config

if TYPE_CHECKING:
    from parl_agents.agents.policy import PolicyAgent


@dataclass(frozen=True)
class AgentFactory:
    """Makes a run's agent with new weights, in the learner or in an actor."""

    config: Config
    model: Callable[..., Any] | None
    observation_space: Any
    action_space: Any

    def __call__(self) -> PolicyAgent:
        from parl_agents.agents.policy import PolicyAgent

        config = self.config
        algorithm = resolve(recipes.of(config.algorithm).algorithm)(
            self._model(), **config.learner.model_dump()
        )
        agent = PolicyAgent(algorithm, self.observation_space, self.action_space, **config.agent.model_dump())
        if pixels.changes_pictures(config.environment) and (config.environment.frame_stack or 1) == 1:
            agent._resize = pixels.preprocessor(config.environment)
        return agent

    def _model(self) -> Any:
        from parl_agents.models import ActorCritic, DefaultModel

        spaces = self.observation_space, self.action_space
        if self.model is None:
            return DefaultModel(*spaces, **self.config.network.model_dump())
        try:
            inspect.signature(self.model).bind(*spaces)
        except TypeError as error:
            raise InputError(
                f"A model's factory must take (observation_space, action_space): {error}."
            ) from None
        model = self.model(*spaces)
        return ActorCritic(*model) if isinstance(model, tuple) and len(model) == 2 else model


def choose_device(device: str) -> None:
    """Make the learner's device Paddle's current one."""
    import paddle

    has_gpu = paddle.device.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
    if device == "gpu" and not has_gpu:
        raise InputError("device=gpu needs a GPU and the paddlepaddle-gpu build. Set device=cpu.")
    paddle.set_device("gpu" if has_gpu and device != "cpu" else "cpu")
