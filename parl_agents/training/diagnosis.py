"""Watches a run for the usual reasons why it does not learn."""

from __future__ import annotations

import contextlib
import csv
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._runtime import streams_preserved
from parl_agents.config.config import Config
from parl_agents.data.rollout import Experience, PolicyInput, Rollout
from parl_agents.models.dormancy import dormant_share
from parl_agents.storage.run_folder import RunFolder
from parl_agents.training.stats import WINDOW, RunStats

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent

_OBSERVATIONS, _STEPS_BETWEEN_MEASUREMENTS = 128, 25_000
_LEAST_ENTROPY, _LEAST_SCALE = 0.05, 0.02
"""Below these, a discrete policy or a Gaussian one has all but stopped exploring."""
_LEAST_SHARE_OF_GAIN = 0.25
_FOR_REWARDS = {
    "intrinsic_reward": "intrinsic_reward=true, which rewards new states",
    "hindsight": "hindsight=true, if its observations have goals",
    "entropy_coeff": "a larger entropy_coeff",
    "exploration_steps": "more exploration_steps",
    "correlated_noise": "correlated_noise=1, which explores further",
}


class Diagnosis:
    """Measures the dormant units as a run goes, and says at its end what has kept it from learning."""

    def __init__(self, agent: LearningAgent, config: Config, folder: RunFolder, stats: RunStats) -> None:
        self._agent, self._config, self._folder, self._stats = agent, config, folder, stats
        self._dormant: dict[str, float] = {}
        self._latest: Mapping[str, float] = {}
        self._was_rewarded: dict[str, bool] = {}
        """Maps each task that has been played to whether it has paid. A single task is named `""`."""

    def observe(self, experience: Experience, metrics: Mapping[str, float]) -> dict[str, float]:
        """Take note of an update that has been counted, and return the latest shares of dormant units.

        They are measured after updates 1, 2, 4, 8 and so on, and every 25,000 steps.
        """
        self._latest, stats = metrics, self._stats
        is_due = (
            stats.updates.bit_count() == 1 or stats.steps % _STEPS_BETWEEN_MEASUREMENTS < experience.steps
        )
        for name, part in experience.parts().items():
            for rollout in part.rollouts:
                self._note_rewards(rollout)
            if (
                is_due
                and part.rollouts
                and (share := self._dormant_share(name, part.rollouts[0])) is not None
            ):
                prefix = f"{name}/" if len(self._agent.policies) > 1 else ""
                self._dormant[f"{prefix}dormant_units"] = share
        return self._dormant

    def findings(self) -> Iterator[str]:
        """Yield what went wrong in the whole run, for each task, with the settings to try."""
        by_task: dict[str, list[float]] = {task: [] for task in self._was_rewarded}
        with self._folder.episodes.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            for row in csv.DictReader(file):
                with contextlib.suppress(KeyError, TypeError, ValueError):  # Someone has edited the file.
                    score = float(row["return"])
                    by_task.setdefault(row.get("task") or "", []).append(score)
        for task, returns in by_task.items():
            if finding := self._finding(task, np.array(returns)):
                yield f"{task}: {finding}" if task else finding

    def _finding(self, task: str, returns: np.ndarray) -> str | None:
        s, began_trained = self._config.learner, bool(self._config.run.init_from)
        is_too_early = not len(returns) and self._stats.steps < self._config.run.steps
        if not (self._was_rewarded.get(task) or returns.any() or is_too_early):
            return f"The agent never saw a reward from the environment. {self._how_to_explore()}"
        if len(returns) < 2 * WINDOW:
            return None
        if (sign := self._sign_of_collapse()) and _has_failed(returns, began_trained):
            return (
                f"The policy has collapsed: {sign}, so it no longer explores, and its return is little or no "
                f"better than at the start. Try learning_rate={s.learning_rate / 3:.1g}, or "
                f"entropy_coeff={max(0.01, 3 * s.entropy_coeff):.1g}."
            )
        if returns.max() == returns.min() < 0 and not (began_trained or self._config.team):
            return (
                f"All {len(returns):,} episodes had the return {returns[0]:g}, so the agent may never have "
                f"found what is rewarded. {self._how_to_explore()}"
            )
        return None

    def _note_rewards(self, rollout: Rollout) -> None:
        for number, task in enumerate(self._config.tasks or [""]):
            if not self._was_rewarded.get(task):
                own = rollout.reward if rollout.task is None else rollout.reward[rollout.task == number]
                self._was_rewarded[task] = bool(own.any())

    def _dormant_share(self, name: str, rollout: Rollout) -> float | None:
        policy, (steps, columns) = self._agent.policies[name], rollout.valid.nonzero()
        if not len(steps):
            return None
        chosen = np.linspace(0, len(steps) - 1, _OBSERVATIONS).astype(int)
        obs, mask = nests.index((rollout.obs, rollout.action_mask), (steps[chosen], columns[chosen]))
        given = PolicyInput(obs, np.ones(_OBSERVATIONS, bool), policy.initial_state(_OBSERVATIONS), mask)
        with streams_preserved():
            act = policy.step_function(greedy=True, value=True)
            return dormant_share(policy.alg.model, functools.partial(act, given))

    def _sign_of_collapse(self) -> str | None:
        """Describe the policy's spread, if the algorithm reports one and it is too small."""
        latest: Mapping[str, Any] = self._latest
        if "entropy_coeff" not in latest:
            return None
        if "mean_scale" in latest:
            scale = latest["mean_scale"]
            return f"its standard deviation is {scale:.1g}" if scale < _LEAST_SCALE else None
        is_low = 0 <= latest.get("entropy", -1) < _LEAST_ENTROPY
        return f"its entropy is {latest['entropy']:.1g}" if is_low else None

    def _how_to_explore(self) -> str:
        own = dict(self._config.learner)
        if own.get("intrinsic_reward"):  # Any bonus counts as switched on.
            own["intrinsic_reward"] = True
        hints = [hint for name, hint in _FOR_REWARDS.items() if own.get(name, 1) != 1]
        return f"Check the environment's rewards. Then try {'; or '.join([*hints, 'more steps'])}."


def _has_failed(returns: np.ndarray, began_trained: bool) -> bool:
    """Return whether the last episodes keep little of the best gain so far, although better is possible.

    A policy that began trained may have had nothing to gain, so it must have fallen.
    """
    means = np.convolve(returns, np.full(WINDOW, 1 / WINDOW), "valid")
    if began_trained:
        return bool(returns[-WINDOW:].max() < np.median(returns[:WINDOW]))
    has_kept_little = means[-1] - means[0] <= _LEAST_SHARE_OF_GAIN * (means.max() - means[0])
    return bool(has_kept_little and returns[-WINDOW:].min() < returns.max())
