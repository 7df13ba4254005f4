"""PARL's QMIX and MADDPG."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents.algorithms import losses
from parl_agents.compat.algorithms.base import ActorCriticAdapter, Adapter, one_step_target
from parl_agents.errors import InputError
from parl_agents.models.distributions import squashed_sample


class QMIX(Adapter):
    """QMIX, for a recurrent agent model and a mixing network.

    `agent_model(obs, hidden)` returns the action values and the next hidden state.
    `qmixer_model(q, state)` mixes the agents' values into the team's.
    """

    compilable = False  # Recording takes time that grows with the square of an episode's length.

    def __init__(
        self,
        agent_model: nn.Layer,
        qmixer_model: nn.Layer,
        double_q: bool = True,
        gamma: float = 0.99,
        lr: float = 0.0005,
        clip_grad_norm: float | None = None,
    ) -> None:
        self._require(agent_model, ["init_hidden", "forward"])
        self._require(qmixer_model, ["forward"])
        if not hasattr(qmixer_model, "n_agents"):
            raise InputError("QMIX needs a qmixer_model with the attribute n_agents.")
        super().__init__(nn.LayerDict({"agent": agent_model, "mixer": qmixer_model}), (), gamma=gamma, lr=lr)
        self.agent_model, self.qmixer_model = agent_model, qmixer_model
        self.target_agent_model, self.target_qmixer_model = copy.deepcopy((agent_model, qmixer_model))
        self.n_agents, self.double_q, self.clip_grad_norm = qmixer_model.n_agents, double_q, clip_grad_norm
        self.params = self.model.parameters()
        clip = nn.ClipGradByGlobalNorm(clip_grad_norm) if clip_grad_norm else None
        self.optimizer = paddle.optimizer.RMSProp(self.lr, 0.99, 1e-5, parameters=self.params, grad_clip=clip)

    def predict_local_q(self, obs: Tensor, hidden_state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the agents' action values and their next hidden state."""
        return self.agent_model(obs, hidden_state)

    def learn(
        self,
        state_batch: Tensor,
        actions_batch: Tensor,
        reward_batch: Tensor,
        terminated_batch: Tensor,
        obs_batch: Tensor,
        available_actions_batch: Tensor,
        filled_batch: Tensor,
    ) -> tuple[float, float]:
        """Take a step on episodes [B, T, ...], and return the loss and the mean TD error.

        Despite its name, `filled_batch` is 1 at padding.
        """
        allowed = available_actions_batch != 0
        terminated, padding = terminated_batch.astype("float32"), filled_batch.astype("float32")
        steps = actions_batch, reward_batch, terminated, padding
        loss, error = self._minimize(self.optimizer, self._loss, state_batch, obs_batch, allowed, *steps)
        return loss.item(), error.item()

    def sync_target(self) -> None:
        """Copy both models' weights to their targets."""
        self._steps.follow(self.target_agent_model, self.agent_model, 1.0)
        self._steps.follow(self.target_qmixer_model, self.qmixer_model, 1.0)

    def _init_hidden_states(self, batch_size: int) -> None:
        """Reset the hidden states. PARL's agent calls this too, as an episode opens."""
        self.hidden_states, self.target_hidden_states = (
            model.init_hidden().unsqueeze(0).expand([batch_size, self.n_agents, -1])
            for model in (self.agent_model, self.target_agent_model)
        )

    def _unroll(self, model: nn.Layer, obs: Tensor, hidden: Tensor) -> Tensor:
        """Return the action values as [B, T, agents, actions]."""
        values = []
        for step in obs.unbind(1):
            q, hidden = model(step.flatten(0, 1), hidden)
            values.append(q.reshape([len(obs), self.n_agents, -1]))
        return paddle.stack(values, 1)

    def _loss(self, state: Tensor, obs: Tensor, allowed: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
        action, reward, terminated, padding = steps
        self._init_hidden_states(len(obs))
        q = self._unroll(self.agent_model, obs, self.hidden_states)
        with paddle.no_grad():
            next_q = self._unroll(self.target_agent_model, obs, self.target_hidden_states)
            best = losses.greedy_value(next_q, q if self.double_q else next_q, allowed)
            values = self.target_qmixer_model(best, state).reshape(reward.shape)
            y = one_step_target(reward, terminated, self.gamma, values.roll(-1, 1))
        total = self.qmixer_model(losses.action_value(q, action), state).flatten()
        counts = (1 - padding) * (terminated.cumsum(1) == terminated).astype("float32")  # Up to the end.
        counts[:, -1] *= terminated[:, -1]  # Unless the last row ends its episode, it only bootstraps.
        weights = losses.mean_weights(counts).flatten()
        return (weights * 2 * losses.value_error(total, y)).sum(), (weights * (y - total)).sum()


class MADDPG(ActorCriticAdapter):
    """MADDPG for one agent, whose critic `model.value(obs_n, act_n)` takes what all agents see and do."""

    compilable = False

    def __init__(
        self,
        model: nn.Layer,
        agent_index: int | None = None,
        act_space: Sequence[Any] | None = None,
        gamma: float | None = None,
        tau: float | None = None,
        actor_lr: float | None = None,
        critic_lr: float | None = None,
    ) -> None:
        if agent_index is None or act_space is None:
            raise InputError(
                "MADDPG needs agent_index, and in act_space a list of all agents' action spaces."
            )
        super().__init__(
            model, nn.ClipGradByNorm(0.5), gamma=gamma, tau=tau, actor_lr=actor_lr, critic_lr=critic_lr
        )
        self.agent_index, self.act_space = agent_index, act_space
        self.continuous_actions = bool(act_space) and hasattr(act_space[0], "high")

    def predict(self, obs: Tensor) -> Tensor:
        """Return continuous actions, or the probabilities of discrete ones."""
        output = self.model.policy(obs)
        return output[0].tanh() if self.continuous_actions else nn.functional.softmax(output)

    def sample(self, obs: Tensor, use_target_model: bool = False) -> Tensor:
        """Draw actions that carry a gradient. Discrete ones are nearly one-hot."""
        output = (self.target_model if use_target_model else self.model).policy(obs)
        return squashed_sample(*output)[0] if self.continuous_actions else losses.gumbel_softmax(output)

    def Q(self, obs_n: list[Tensor], act_n: list[Tensor], use_target_model: bool = False) -> Tensor:
        """Return the critic's value of all agents' observations and actions."""
        return (self.target_model if use_target_model else self.model).value(obs_n, act_n)

    def learn(self, obs_n: list[Tensor], act_n: list[Tensor], target_q: Tensor) -> Tensor:
        """Update the actor, the critic and the target. Return the critic's loss."""
        self._actor_learn(obs_n, act_n)
        loss = self._critic_learn(obs_n, act_n, target_q.detach())
        self.sync_target()
        return loss

    def _actor_loss(self, obs_n: list[Tensor], act_n: list[Tensor]) -> Tensor:
        own, actions = obs_n[self.agent_index], list(act_n)
        actions[self.agent_index] = self.sample(own)
        outputs = paddle.concat(nests.leaves(self.model.policy(own)), -1)
        return 1e-3 * outputs.square().mean() - self.Q(obs_n, actions).mean()

    def _critic_loss(self, obs_n: list[Tensor], act_n: list[Tensor], target_q: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.Q(obs_n, act_n).flatten(), target_q.flatten())
