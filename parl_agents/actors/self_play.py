"""An agent at play in turn-based games: against itself, its earlier selves, or fixed opponents."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.actors.runner import EnvRunner
from parl_agents.data.rollout import ActionOutput, Episode, PolicyInput
from parl_agents.envs.adapters.turn_based import TurnBasedVector
from parl_agents.envs.environment import Environment
from parl_agents.envs.vector import Observed

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent
    from parl_agents.agents.fixed import Fixed


def open_runner(
    agent: LearningAgent,
    environment: Environment,
    seeds: Sequence[int],
    threads: int = 1,
    step_limit: int | None = None,
    opponents: Mapping[str, Fixed] | None = None,
    first_side: int = 0,
    **mode: bool,
) -> EnvRunner:
    """On new copies of an environment of any kind. `opponents` and `first_side` are for turn-based games."""
    if environment.is_turn_based:
        return GameRunner(
            agent, environment, environment.make, seeds, step_limit, opponents, first_side, **mode
        )
    return EnvRunner(agent, environment.make_vector(seeds, threads, step_limit), len(seeds), **mode)


class GameRunner(EnvRunner):
    """An episode is a game, with the return and the moves of the side that the agent took.

    `opponents` move for the players that they name, when the agent does not. The agent's own policies move
    for the others, or while it is `collecting`, in some games those from its pool.
    """

    def __init__(
        self,
        agent: LearningAgent,
        environment: Environment,
        make: Callable[[], Any],
        seeds: Sequence[int],
        step_limit: int | None = None,
        opponents: Mapping[str, Fixed] | None = None,
        first_side: int = 0,
        **mode: bool,
    ) -> None:
        leaders = {policy: name for name, policy in reversed(list(agent.policy_of.items()))}
        columns = {name: leaders[policy] for name, policy in agent.policy_of.items()}
        self._opponents = _Opponents(agent, {**agent.fixed, **(opponents or {})}, len(seeds), mode)
        self._games = TurnBasedVector(
            environment, make, seeds, columns, self._opponents, step_limit, first_side
        )
        super().__init__(agent, self._games, len(seeds), **mode)

    def step(self, active: np.ndarray | None = None) -> Any:
        self._numbers = self._opponents.numbers.copy()  # The next game's take their place within the step.
        return super().step(active)

    def episode(self, i: int) -> Episode:
        side, returns = self._games.ended.get(i) or self._games.result(i)
        score = returns[side]
        best_other = max((returns[name] for name in returns if name != side), default=score)
        return Episode(
            score,
            int(self._lengths[i]),
            scores={side: score},
            outcome=int(np.sign(score - best_other)),
            opponent=int(self._numbers[i]) or None,
        )


class _Opponents:
    def __init__(self, agent: Any, fixed: Mapping[str, Fixed], count: int, mode: Mapping[str, bool]) -> None:
        greedy = mode.get("greedy", False)
        self._pool = agent.pool if mode.get("collecting") else None
        self.numbers = np.zeros(count, np.int64)
        """For each game, the pool's `number` as it began, or 0 if it is against the present policies."""
        own = {name: agent.policies[policy] for name, policy in agent.policy_of.items()}
        self._states = {name: one.initial_state(count) for name, one in (own | dict(fixed)).items()}
        self._present: dict[str, Callable[[PolicyInput], ActionOutput]] = {
            name: _padded(policy.step_function(greedy, value=False)) for name, policy in own.items()
        } | {name: functools.partial(one.act, greedy=greedy) for name, one in fixed.items()}
        self._earlier = {
            name: _padded(self._pool.policies[policy].step_function(greedy, value=False))
            for name, policy in agent.policy_of.items()
            if self._pool
        }

    def begin(self, game: int) -> None:
        pool = self._pool
        self.numbers[game] = pool.number if pool and np.random.random() < pool.share else 0

    def act(self, player: str, games: np.ndarray, observed: Observed, first: np.ndarray) -> Nest:
        given = observed.obs, first, nests.index(self._states[player], games), observed.action_mask
        is_earlier = (self.numbers[games] > 0) & (player in self._earlier)
        groups = [
            (acts, rows)
            for acts, rows in ((self._present, ~is_earlier), (self._earlier, is_earlier))
            if rows.any()
        ]
        outputs = [acts[player](PolicyInput(*nests.index(given, rows))) for acts, rows in groups]
        order = np.concatenate([np.flatnonzero(rows) for _, rows in groups]).argsort()
        action, state = nests.index(nests.concatenate([(one.action, one.state) for one in outputs]), order)
        nests.map_leaves(lambda held, new: held.__setitem__(games, new), self._states[player], state)
        return action


def _padded(act: Callable[[PolicyInput], ActionOutput]) -> Callable[[PolicyInput], ActionOutput]:
    """On batches whose size is a power of two, as a network's kernels are prepared anew for each size."""

    def padded(given: PolicyInput) -> ActionOutput:
        size = len(given.first)
        rows = np.arange(1 << (size - 1).bit_length()) % size
        return ActionOutput(*nests.index(act(PolicyInput(*nests.index(given, rows))), slice(size)))

    return padded
