"""Steps an agent in parallel environments, for collecting and for evaluation alike."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.data.rollout import ActionOutput, Episode, PolicyInput
from parl_agents.envs.adapters.turn_based import TurnBasedVector
from parl_agents.envs.environment import Environment
from parl_agents.envs.vector import SOLO, EnvStep, MultiAgentVectorEnv, Observed

if TYPE_CHECKING:
    from parl_agents.agents.fixed import Fixed


def open_runner(
    agent: Any,
    environment: Environment,
    seeds: Sequence[int],
    threads: int = 1,
    step_limit: int | None = None,
    opponents: Mapping[str, Fixed] | None = None,
    first_side: int = 0,
    make: Callable[[], Any] | None = None,
    **mode: bool,
) -> EnvRunner:
    """Open a runner on one parallel environment for each seed, whatever the environment's kind.

    Args:
        agent: A `LearningAgent`, or anything else with its `policies`, `policy_of` and `fixed`.
        threads, step_limit: As in `Environment.make_vector`.
        opponents: In a turn-based game, they move for the players that they name when the agent does not.
        first_side: In a turn-based game, the index of the side that the agent takes first.
        make: It makes each single environment, in place of `environment.make`.
        mode: The keywords of `PolicyMap.acting`.
    """
    if environment.is_turn_based:
        others = _Opponents(agent, {**agent.fixed, **(opponents or {})}, len(seeds), mode)
        games = TurnBasedVector(
            environment, make or environment.make, seeds, _columns(agent), others, step_limit, first_side
        )
        return _GameRunner(agent, games, others, **mode)
    if make:
        return EnvRunner(agent, environment.vector_of(make, seeds, step_limit), len(seeds), **mode)
    return EnvRunner(agent, environment.make_vector(seeds, threads, step_limit), len(seeds), **mode)


class EnvRunner:
    """Steps `count` parallel environments, and holds each agent's next observation and recurrent state.

    It owns `envs`, and closes them if it cannot start. The other arguments are those of `open_runner`.
    """

    observed: dict[str, Observed]
    first: dict[str, np.ndarray]
    state: dict[str, Nest]
    _scores: np.ndarray
    _took_part: np.ndarray
    _lengths: np.ndarray
    _costs: np.ndarray | None

    def __init__(self, agent: Any, envs: MultiAgentVectorEnv, count: int, **mode: bool) -> None:
        from parl_agents.agents.policy_map import PolicyMap  # It loads Paddle.

        self._agent, self._envs, self._count = agent, envs, count
        self.task = envs.task
        """With several tasks, the number of each environment's, [B]."""
        self.steps = 0
        """The number of environment steps in which some agent acted."""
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
        """Step the environments that are `active`, by default all.

        Returns each agent's output and step, and by environment the episodes that ended.
        """
        inputs = {
            name: PolicyInput(seen.obs, self.first[name], self.state[name], seen.action_mask, seen.present)
            for name, seen in self.observed.items()
        }
        outputs = self._act(inputs)
        steps = self._envs.step_all({name: move.action for name, move in outputs.items()}, active)
        counted = np.ones(self._count, bool) if active is None else active
        for k, (name, step) in enumerate(steps.items()):
            self._scores[k] += step.reward * counted
            self._took_part[k] |= True if inputs[name].present is None else inputs[name].present
            self.observed[name], self.state[name] = step.observed, outputs[name].state
            self.first[name] = step.terminated | step.truncated | ~counted
        if self._costs is not None:
            self._costs += step.cost * counted[:, None]
        self._lengths += (moved := counted & _anyone(inputs.values()))
        self.steps += int(moved.sum())
        episodes = {
            i: dataclasses.replace(self.episode(i), info=(step.info or {}).get(i, {}))
            for i in np.flatnonzero(step.over & counted).tolist()
        }
        if episodes:
            self._scores[:, step.over], self._took_part[:, step.over], self._lengths[step.over] = 0, False, 0
            if self._costs is not None:
                self._costs[step.over] = 0
        return outputs, steps, episodes

    def episode(self, i: int) -> Episode:
        """Return the episode of environment `i` as it stands. Returns are raw, and of a whole game."""
        rows = zip(self.observed, self._scores[:, i].tolist(), self._took_part[:, i], strict=True)
        scores = {name: score for name, score, took_part in rows if took_part}
        if SOLO in scores:
            task = None if self.task is None else self._envs.task_names[self.task[i]]
            sums = [] if self._costs is None else self._costs[i].tolist()
            costs = dict(zip(self._envs.cost_keys, sums, strict=True))
            return Episode(scores[SOLO], int(self._lengths[i]), task=task, costs=costs)
        # In a zero-sum game the mean over all agents is always 0. Substitutes may play for all learners.
        counted = [
            scores[name] for name in scores if name in self._agent.policy_of or not self._agent.policy_of
        ]
        return Episode(sum(counted) / max(1, len(counted)), int(self._lengths[i]), scores)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment, and return the results."""
        return self._envs.call(name, *args, **kwargs)

    def snapshot(self) -> dict[str, Any]:
        """Return what `restore` needs to go on within the open episodes."""
        sums = nests.map_leaves(np.array, (self._scores, self._took_part, self._lengths, self._costs))
        return {
            "envs": self._envs.snapshot(),
            "observed": nests.leaves(self.observed),
            "held": nests.leaves([self.first, self.state, sums]),
        }

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """Go on from a snapshot and return True, or reset if the environments cannot be led there."""
        if (observed := self._envs.replay(snapshot["envs"])) is None:
            self._begin(self._envs.reset_all())
            return False
        if not all(map(np.array_equal, nests.leaves(observed), snapshot["observed"])):
            return self.restore({"envs": None})
        form = [self.first, self.state, self._scores, self._took_part, self._lengths, self._costs]
        held = nests.refill(form, map(np.array, snapshot["held"]))
        self.first, self.state, self._scores, self._took_part, self._lengths, self._costs = held
        self.observed = observed
        return True

    def close(self) -> None:
        """Close the environments."""
        self._envs.close()

    def _begin(self, observed: dict[str, Observed]) -> None:
        self.observed, self.state = observed, self.policy_map.initial_states(self._count)
        self.first = {name: np.ones(self._count, bool) for name in observed}
        self._scores, self._lengths = np.zeros((len(observed), self._count)), np.zeros(self._count, np.int64)
        self._took_part = np.zeros(self._scores.shape, bool)
        self._costs = np.zeros((self._count, len(self._envs.cost_keys))) if self._envs.cost_keys else None


def _anyone(inputs: Iterable[PolicyInput]) -> Any:
    """Tell for each environment whether some agent is there to act."""
    present: list[Any] = [given.present for given in inputs]
    return True if present[0] is None else np.any(present, 0)


def _columns(agent: Any) -> dict[str, str]:
    """Map each side that the agent takes to the first side of the same policy, so they share one batch."""
    if not agent.policy_of:
        return {side: side for side in agent.fixed}
    first_sides: dict[str, str] = {}
    return {side: first_sides.setdefault(policy, side) for side, policy in agent.policy_of.items()}


class _GameRunner(EnvRunner):
    """Steps turn-based games. An episode has the return and the moves of the side that the agent took."""

    def __init__(self, agent: Any, games: TurnBasedVector, opponents: _Opponents, **mode: bool) -> None:
        self._games, self._opponents = games, opponents
        super().__init__(agent, games, len(opponents.numbers), **mode)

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
    """Moves for the other sides: by `fixed` if that names the player, and else by the agent's policies.

    While the agent is collecting, earlier policies from its pool take their place in some games.
    """

    def __init__(self, agent: Any, fixed: Mapping[str, Fixed], count: int, mode: Mapping[str, bool]) -> None:
        greedy = mode.get("greedy", False)
        self._pool = agent.pool if mode.get("collecting") else None
        self.numbers = np.zeros(count, np.int64)
        """Each game has the pool's `number` as it began, or 0 if it is against the present policies."""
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
    """Pad each batch to a power of two, as a network's kernels are prepared anew for each size."""

    def padded(given: PolicyInput) -> ActionOutput:
        size = len(given.first)
        rows = np.arange(1 << (size - 1).bit_length()) % size
        return ActionOutput(*nests.index(act(PolicyInput(*nests.index(given, rows))), slice(size)))

    return padded
