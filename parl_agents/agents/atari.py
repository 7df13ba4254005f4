"""The agent of PARL's IMPALA example."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_agents.algorithms import parl_calls
from parl_agents.backend.tensors import to_tensor
from parl_agents.core.bases import Agent


class AtariAgent(Agent):
    """Takes and gives flat NumPy batches. Frames are NCHW, and reach the model as unscaled float32."""

    def sample(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return sampled actions, int64 [B], and the logits behind them, float32 [B, A]."""
        with paddle.no_grad():
            choice = parl_calls.choice(self.alg, _tensor(obs, np.float32))
            return choice.sample().numpy(), choice.logits.numpy()

    def predict(self, obs: np.ndarray) -> np.ndarray:
        """Return greedy actions, int64 [B]."""
        with paddle.no_grad():
            return parl_calls.choice(self.alg, _tensor(obs, np.float32)).mode().numpy()

    def learn(
        self,
        obs: np.ndarray,
        actions: np.ndarray,
        behaviour_logits: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        lr: float,
        entropy_coeff: float,
    ) -> tuple[np.ndarray, ...]:
        """Call `IMPALA.learn` on arrays.

        Return the total, policy and value losses, the entropy and the KL divergence.
        """
        loss, kl = self.alg.learn(
            _tensor(obs, np.float32),
            _tensor(actions, np.int64),
            _tensor(behaviour_logits, np.float32),
            _tensor(rewards, np.float32),
            _tensor(dones, bool),
            lr,
            entropy_coeff,
        )
        return tuple(part.numpy() for part in (loss.total_loss, loss.pi_loss, loss.vf_loss, loss.entropy, kl))


def _tensor(array: np.ndarray, dtype: Any) -> Tensor:
    return to_tensor(np.array(array, dtype, order="C"))
