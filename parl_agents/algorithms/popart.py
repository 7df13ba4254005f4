"""A value output for each task, and PopArt, which keeps each on a scale of its own (Hessel et al., 2019).

The critic's output n is the value v = σ n + μ in the task's normalised units. The return of the rewards
(r - (1 - γ) μ) / σ, bootstrapped from n, is exactly (G - μ) / σ. So PopArt converts a rollout's rewards, and
any estimator then gives the paper's normalised targets and advantages, with no change to a loss.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor, nn

from parl_agents.algorithms.losses import action_value
from parl_agents.core.weights import get_weights, set_weights
from parl_agents.models.on_policy import DefaultModel
from parl_agents.models.outputs import Network

_LEAST_STEP = 3e-4
"""The paper's step size β. Ours falls to it, as most runs are too short for so slow an average."""
_RECENCY = 4
"""Until then the n-th step size is 4 / (n + 3), and the first guess at the scale counts as the first."""
_LEAST_SCALE = 1e-4
"""The paper's bound on σ, here relative to the size of the task's first rewards and to its mean."""
_LIMIT = 30.0
"""In the statistics a target counts as at most so many σ off, so that one bad reading cannot set σ."""


class TaskValues(nn.Layer):
    """Gives the value of each step's own task, from the critic's output.

    The built-in model's last layer gets an output for each task. Any other model gives one number, which a
    learned linear layer here turns into one for each task.
    """

    def __init__(self, network: Network, tasks: int) -> None:
        super().__init__()
        self.tasks, self.linear = tasks, None
        if _has_built_in_critic(network.model):
            head, network.value_outputs = network.model.critic.head, tasks
            first = get_weights(head)
        else:
            head = self.linear = nn.Layer()
            first = {"weight": np.ones((1, 1), np.float32), "bias": np.zeros(1, np.float32)}
        for name, array in first.items():
            alike = nn.initializer.Assign(np.repeat(array[..., :1], tasks, -1))
            setattr(head, name, head.create_parameter([*array.shape[:-1], tasks], default_initializer=alike))

    def forward(self, values: Tensor, task: Tensor | None) -> Tensor:
        if self.linear is not None:
            values = values.unsqueeze(-1) * self.linear.weight + self.linear.bias
        return action_value(values, task) if self.tasks > 1 else values.reshape(values.shape[:2])

    def preserve_outputs(self, model: nn.Layer, old: Statistics, new: Statistics) -> None:
        """Rescale the last layer, so that each σ n + μ is under the `new` statistics what it was."""
        head = model.critic.head if self.linear is None else self.linear
        last = get_weights(head)
        weight = last["weight"] * old.scale / new.scale
        bias = (old.scale * last["bias"] + old.mean - new.mean) / new.scale
        set_weights(head, {"weight": weight, "bias": bias})


def _has_built_in_critic(model: nn.Layer) -> bool:
    """Tell whether the model's values are sure to be the output of the linear layer `critic.head`."""
    methods = "value", "policy_and_value", "unroll", "_values"
    if any(getattr(type(model), name, None) is not getattr(DefaultModel, name) for name in methods):
        return False
    return isinstance(getattr(model.critic, "head", None), nn.Linear)


class Statistics(NamedTuple):
    """Holds the running moments of the value targets, each as an array over the tasks."""

    mean: np.ndarray
    """μ."""
    scale: np.ndarray
    """σ, the standard deviation."""
    unit: np.ndarray
    """The size of the task's first rewards, or 0 before any has come."""
    updates: np.ndarray

    @staticmethod
    def initial(tasks: int) -> Statistics:
        """Return μ = 0 and σ = 1, under which rewards stay as they are."""
        return Statistics(np.zeros(tasks), np.ones(tasks), np.zeros(tasks), np.ones(tasks))

    def with_units(self, reward: np.ndarray, task: np.ndarray, total: Total) -> Statistics:
        """Begin σ at the geometric mean of a task's first rewards other than 0, if these steps have them.

        The critic knows nothing of their size, so its outputs are not preserved. Learning then takes the same
        course in whatever units each task pays.
        """
        if self.unit.all():
            return self
        paid = reward != 0
        count, logs = self._sums(task[paid], [np.log(np.abs(reward[paid], dtype=float))], total)
        is_first = (count > 0) & (self.unit == 0)
        unit = np.where(is_first, np.exp(logs / np.maximum(count, 1)), self.unit)
        return self._replace(unit=unit, scale=np.where(is_first, unit, self.scale))

    def normalized_rewards(self, reward: np.ndarray, discount: np.ndarray, task: np.ndarray) -> np.ndarray:
        """Return the rewards whose returns are normalised. `discount` is γ, or 0 where a step terminates."""
        return ((reward - (1 - discount) * self.mean[task]) / self.scale[task]).astype(np.float32)

    def moved(self, targets: np.ndarray, task: np.ndarray, total: Total) -> Statistics:
        """Move the first and second moments a step toward those of the normalised `targets`."""
        targets = targets.astype(float).clip(-_LIMIT, _LIMIT)
        count, first, second = self._sums(task, [targets, targets**2], total)
        moves = (count > 0) & (self.unit > 0)
        step = moves * np.maximum(_RECENCY / (_RECENCY + self.updates), _LEAST_STEP)
        # In normalised units, the moments so far are 0 and 1.
        first, second = step * first / np.maximum(count, 1), 1 - step + step * second / np.maximum(count, 1)
        mean = self.mean + self.scale * first
        least = _LEAST_SCALE * np.maximum(self.unit, np.abs(mean))
        scale = np.maximum(self.scale * np.sqrt(second - first**2), least)
        return Statistics(mean, scale, self.unit, self.updates + moves)

    def metrics(self, tasks: Sequence[str]) -> dict[str, float]:
        """Return μ and σ by the names under which they are logged. With one task, `tasks` is empty."""
        ends = [f"/{name}" for name in tasks] or [""]
        by_name = {"popart_mean": self.mean, "popart_std": self.scale}
        return {name + end: float(one[i]) for name, one in by_name.items() for i, end in enumerate(ends)}

    def _sums(self, task: np.ndarray, terms: Sequence[np.ndarray], total: Total) -> np.ndarray:
        """Return a row with each task's number of steps, and then a row with its sum of each term."""
        sums = [np.bincount(task, term, len(self.mean)) for term in (None, *terms)]
        return total(np.concatenate(sums, dtype=float)).reshape(len(sums), -1)


Total = Callable[[np.ndarray], np.ndarray]
"""Adds up a vector over the workers of a data-parallel run."""


def tasks_of(steps: Any) -> np.ndarray:
    """Return the number of each step's task in a rollout or a batch, as an array [T, B]."""
    return np.zeros(steps.valid.shape, np.int64) if steps.task is None else steps.task.numpy()
