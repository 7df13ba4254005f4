"""An agent at play in its environments, step by step: for collecting and for evaluation alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents.data.rollout import ActionOutput, Episode, PolicyInput
from parl_agents.envs.vector import SOLO, EnvStep, MultiAgentVectorEnv, Observed

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent


class EnvRunner:
    """Holds, by agent, what it sees next and what it remembers. `mode` is that of `PolicyMap.acting`.

    It owns `envs`, and closes them if it cannot start.
    """

    observed: dict[str, Observed]
    first: dict[str, np.ndarray]
    state: dict[str, nests.Nest]
    _scores: np.ndarray
    _took_part: np.ndarray
    _lengths: np.ndarray

    def __init__(self, agent: LearningAgent, envs: MultiAgentVectorEnv, count: int, **mode: bool) -> None:
        from parl_agents.agents.policy_map import PolicyMap  # It loads Paddle.

        self._agent, self._envs, self._count = agent, envs, count
        self.steps = 0
        """Those in which some agent acted."""
        try:
            self.policy_map = PolicyMap(agent)
            self._act = self.policy_map.acting(**mode)
            self._begin(envs.reset_all())
        except BaseException:
            envs.close()
            raise

    def step(
        self, active: np.ndarray | None = None
    ) -> tuple[dict[str, ActionOutput], dict[str, EnvStep], dict[int, Episode]]:
        """Also gives, by environment, the episodes that ended. Only the `active` environments count."""
        turns = {
            name: PolicyInput(seen.obs, self.first[name], self.state[name], seen.action_mask, seen.present)
            for name, seen in self.observed.items()
        }
        moves = self._act(turns)
        steps = self._envs.step_all({name: move.action for name, move in moves.items()}, active)
        counted = np.ones(self._count, bool) if active is None else active
        for k, (name, step) in enumerate(steps.items()):
            self._scores[k] += step.reward * counted
            self._took_part[k] |= True if turns[name].present is None else turns[name].present
            self.observed[name], self.state[name] = step.observed, moves[name].state
            self.first[name] = step.terminated | step.truncated | ~counted
        self._lengths += (moved := counted & _anyone(turns.values()))
        self.steps += int(moved.sum())
        episodes = {
            i: dataclasses.replace(self.episode(i), info=(step.info or {}).get(i, {}))
            for i in np.flatnonzero(step.over & counted).tolist()
        }
        if episodes:
            self._scores[:, step.over], self._took_part[:, step.over], self._lengths[step.over] = 0, False, 0
        return moves, steps, episodes

    def episode(self, i: int) -> Episode:
        """As it stands in one environment. Scores are raw, and of a whole game."""
        rows = zip(self.observed, self._scores[:, i].tolist(), self._took_part[:, i], strict=True)
        scores = {name: score for name, score, took_part in rows if took_part}
        if SOLO in scores:
            return Episode(scores[SOLO], int(self._lengths[i]))
        # In a zero-sum game the mean over all agents is always 0. Substitutes may play for all learners.
        counted = [
            scores[name] for name in scores if name in self._agent.policy_of or not self._agent.policy_of
        ]
        return Episode(sum(counted) / max(1, len(counted)), int(self._lengths[i]), scores)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._envs.call(name, *args, **kwargs)

    def snapshot(self) -> dict[str, Any]:
        held = [self.first, self.state, self._scores.copy(), self._took_part.copy(), self._lengths.copy()]
        return {
            "envs": self._envs.snapshot(),
            "observed": nests.leaves(self.observed),
            "held": nests.leaves(held),
        }

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """Go on from a snapshot if the environments can be led there, and else begin anew."""
        if (observed := self._envs.replay(snapshot["envs"])) is None:
            self._begin(self._envs.reset_all())
            return False
        if not all(map(np.array_equal, nests.leaves(observed), snapshot["observed"])):
            return self.restore({"envs": None})
        form = [self.first, self.state, self._scores, self._took_part, self._lengths]
        held = nests.refill(form, map(np.array, snapshot["held"]))
        self.first, self.state, self._scores, self._took_part, self._lengths = held
        self.observed = observed
        return True

    def close(self) -> None:
        self._envs.close()

    def _begin(self, observed: dict[str, Observed]) -> None:
        self.observed, self.state = observed, self.policy_map.initial_states(self._count)
        self.first = {name: np.ones(self._count, bool) for name in observed}
        self._scores, self._lengths = np.zeros((len(observed), self._count)), np.zeros(self._count, np.int64)
        self._took_part = np.zeros(self._scores.shape, bool)


def _anyone(inputs: Iterable[PolicyInput]) -> Any:
    """[B]: some agent is there to act."""
    present: list[Any] = [given.present for given in inputs]
    return True if present[0] is None else np.any(present, 0)
