"""The agent of the algorithms that learn from a dataset."""

from __future__ import annotations

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents._runtime import streams_preserved
from parl_agents.agents.acting import ActingAgent
from parl_agents.algorithms.learner import LossOutput, means
from parl_agents.backend.tensors import to_tensor
from parl_agents.data.dataset import Dataset
from parl_agents.data.policy_value import held_out_value
from parl_agents.data.rollout import Experience, PolicyInput
from parl_agents.data.transitions import TransitionBatch


class OfflineAgent(ActingAgent):
    """Learns from minibatches of a dataset. Keywords are preprocessing settings."""

    def learn_from(self, experience: Experience) -> dict[str, float]:
        """Take a gradient step on each minibatch.

        The experience has the dataset, the rows of each minibatch, and whether an estimate is due.
        """
        [(dataset, minibatches, is_judged)], outputs = experience.batches, list[LossOutput]()
        self.alg.engine.snapshot()
        for rows in minibatches:
            outputs += self.alg.update(self._batch(dataset, rows))
        metrics = means(outputs)
        if len(dataset.held_out_rows):
            with streams_preserved():
                metrics |= self.alg.validate(self._batch(dataset, dataset.held_out_rows))
        if is_judged:
            with streams_preserved():
                metrics["held_out_value"] = held_out_value(dataset, self._greedy, self.alg.settings.gamma)
        return metrics

    def _greedy(self, obs: Nest, mask: np.ndarray | None) -> Nest:
        first = np.ones(len(nests.leaves(obs)[0]), bool)
        return self.step_function(greedy=True, value=False)(PolicyInput(obs, first, (), mask)).action

    def _batch(self, dataset: Dataset, rows: np.ndarray) -> TransitionBatch:
        batch, given = dataset.transitions(rows, self.alg.settings.gamma), self.preprocessing
        if (mask := self._mask(batch.obs, batch.mask, 1)) is not None:
            mask = mask | self._taken(batch.action)  # Some environments let an agent ignore their masks.
        batch = batch._replace(obs=given.observations(batch.obs), mask=mask)
        if self.alg.settings.needs_rewards:
            batch = batch._replace(
                reward=given.rewards(batch.reward) if given.rewards else batch.reward,
                next_obs=given.observations(batch.next_obs),
                next_mask=self._mask(batch.next_obs, batch.next_mask, 1),
            )
        else:
            batch = batch._replace(next_obs=None, next_mask=None)
        return TransitionBatch(*nests.map_leaves(to_tensor, batch))

    def _taken(self, action: Nest) -> np.ndarray:
        """Return the action masks that allow these actions alone."""
        pairs = zip(nests.leaves(spaces.as_nest(self.action_space)), nests.leaves(action), strict=True)
        each = [
            x.reshape(len(x), -1)[:, k, None] == np.arange(size)
            for part, x in pairs
            for k, size in enumerate(spaces.choices(part))
        ]
        return np.concatenate(each, 1)
