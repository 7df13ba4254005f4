"""PettingZoo's turn-based (AEC) games, as seen from the learner's side of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs import calls
from parl_agents.envs.adapters import SerialVector
from parl_agents.envs.adapters.parallel import TeamAdapter, check_names
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import AgentReader, EnvStep, MultiAgentVectorEnv, Observed, StepBuilder, mask_in
from parl_agents.errors import InputError, TrainingError


class TurnBasedAdapter(TeamAdapter):
    """The adapter for a PettingZoo AEC environment that has no parallel form."""

    def vector_of(
        self, make: Callable[[], Any], seeds: Sequence[int], step_limit: int | None
    ) -> MultiAgentVectorEnv:
        raise InputError("A turn-based game cannot be stepped without opponents. Use start_actors.")

    def _describe(self, made: Any, probe: Any) -> None:
        spec = self.spec
        if spec.settings.central_critic or spec.settings.observe_others:
            raise InputError(
                "central_critic and observe_others are for agents that act at the same time, and this game "
                "is turn-based. To show keys of a Dict observation only to the critic, use critic_only."
            )
        super()._describe(made, probe)
        spec.is_turn_based = True
        *general, title = spec.kinds
        spec.kinds = [*general, "turn-based", *(["board"] if "grid" in general else []), title]

    def _open(self, probe: Any) -> tuple[Mapping[Any, Nest], dict[str, bool]]:
        probe.reset(seed=0)
        first = {probe.agent_selection: probe.observe(probe.agent_selection)}
        # Only the player whose turn it is need have a mask.
        has_mask = any(mask_in(info) is not None for info in calls.as_mapping(probe.infos, "infos").values())
        return first, dict.fromkeys(map(str, probe.possible_agents), has_mask)


class Opponents(Protocol):
    """The players that move for all sides but the learner's."""

    def begin(self, game: int) -> None:
        """Note that a new game opens in the parallel environment `game`."""

    def act(self, player: str, games: np.ndarray, observed: Observed, first: np.ndarray) -> Nest:
        """Return the actions of `player` in these `games`. `first` marks its first move of a game."""


class Result(NamedTuple):
    """The result of a game, with each player's return."""

    side: str
    """The player for which the learner moved."""
    returns: dict[str, float]


class TurnBasedVector(SerialVector):
    """Steps a game for each seed. The learner takes one side, the next one in each new game.

    A step lasts from the learner's move to its next turn, and its reward is all that arrives meanwhile.

    Args:
        columns: Maps each side that the learner takes to the agent under whose name its steps come and go,
            so that the players of one policy fill one batch.
        opponents: They move for the other sides.
        step_limit: If given, a game is truncated after that many of the learner's moves.
        first_side: The index of the side that the learner takes first in the first environment.
    """

    def __init__(
        self,
        environment: EnvironmentSpec,
        make: Callable[[], Any],
        seeds: Sequence[int],
        columns: Mapping[str, str],
        opponents: Opponents,
        step_limit: int | None = None,
        first_side: int = 0,
    ) -> None:
        super().__init__(environment, make, seeds)
        self._columns, self._opponents, self._limit = columns, opponents, step_limit
        self._players: dict[str, AgentReader] = {}
        for name, action_space in environment.action_space.items():
            self._players[name] = AgentReader(environment.observation_space[name], action_space, name)
            self._players[name].has_masks = bool(environment.masked_agents and spaces.options(action_space))
        self._games = [_Game(env, self._players) for env in self._envs]
        self._sides = first_side + np.arange(len(seeds))
        self.ended: dict[int, Result] = {}
        """Maps each environment whose game ended in the last step to its result."""

    def reset_all(self) -> dict[str, Observed]:
        self._begin(dict(enumerate(self._seeds)))
        return self._observed()

    def step_all(self, actions: Mapping[str, Nest], active: np.ndarray | None = None) -> dict[str, EnvStep]:
        games, present = self._games, self._present
        stepped = self._indices(active)
        for i in stepped:
            if games[i].turn:  # Else it ended before the learner's first turn, and this step only counts it.
                games[i].move(nests.index(actions[self._columns[games[i].side]], i), self._limit)
        self._let_others_move(stepped)

        reward = np.zeros(len(games))
        for i in stepped:
            reward[i] = games[i].reward
        self.ended = {i: self.result(i) for i in stepped if not games[i].turn}
        finals = {i: games[i].final for i in stepped if games[i].final is not None}
        metrics = {i: self._metrics(games[i].info) for i in self.ended}
        self._begin(dict.fromkeys(self.ended))

        steps = {}
        for name, observed in self._observed().items():
            step = StepBuilder(self._players[name], len(games))
            step.reward, step.terminated = reward * present[name], ~present[name]
            for i in sorted({*self.ended, *finals}):
                if i in finals and present[name][i]:
                    step.truncate(i, finals[i])
                elif i in self.ended:
                    step.terminated[i] = True
            steps[name] = step.build(observed, metrics)
        return steps

    def result(self, i: int) -> Result:
        """Return the result of the open game in environment `i`, as it stands."""
        return Result(self._games[i].side, self._games[i].returns)

    def _begin(self, seeds: Mapping[int, int | None]) -> None:
        sides = list(self._columns)
        for i, seed in seeds.items():
            self._games[i].begin(seed, sides[self._sides[i] % len(sides)])
            self._sides[i] += 1
            self._opponents.begin(i)
        self._let_others_move(list(seeds))

    def _let_others_move(self, indices: Sequence[int]) -> None:
        games = self._games
        while indices := [i for i in indices if games[i].turn not in (None, games[i].side)]:
            name = games[indices[0]].turn
            assert name is not None
            rows = [i for i in indices if games[i].turn == name]
            observed = self._players[name].observed([games[i].seen for i in rows])
            first = np.array([name not in games[i].moves for i in rows])
            chosen = self._opponents.act(name, np.array(rows), observed, first)
            for k, i in enumerate(rows):
                games[i].move(nests.index(chosen, k), self._limit)

    def _observed(self) -> dict[str, Observed]:
        turns = [self._columns[game.side] if game.turn else None for game in self._games]
        self._present = {name: np.array([turn == name for turn in turns]) for name in self._columns.values()}
        observed = {}
        for name, present in self._present.items():
            player = self._players[name]
            rows = [game.seen if present[i] else player.blank for i, game in enumerate(self._games)]
            observed[name] = player.observed(rows, present)
        return observed


class _Game:
    """One parallel environment. It rests only where a player has to move, or at the end of a game."""

    side: str
    turn: str | None
    """The player to move, or None at the end."""
    seen: Any = None
    """What that player sees."""
    reward: float
    """The side's reward since its last move."""
    final: Any
    """What the side saw last, if it was truncated."""
    info: Mapping[str, Any]
    """The side's last info."""

    def __init__(self, env: Any, players: Mapping[str, AgentReader]) -> None:
        self.env, self._players, self._rewards = env, players, _Rewards(env)

    def begin(self, seed: int | None, side: str) -> None:
        self.env.reset(seed=seed)
        self.side, self.reward, self.final, self.info = side, 0.0, None, {}
        self.returns: dict[str, float] = {side: 0.0}
        self.moves: dict[str, int] = {}
        self._left: set[str] = set()
        self._pay(self._rewards.totals())
        self._advance(None)

    def move(self, action: Nest, limit: int | None) -> None:
        """Make a move. With a `limit`, the game is truncated after that many of the side's moves."""
        assert self.turn is not None
        self.moves[self.turn] = self.moves.get(self.turn, 0) + 1
        if self.turn == self.side:
            self.reward = 0.0
        self._pay(self._rewards.step(action))
        self._advance(limit)

    def _advance(self, limit: int | None) -> None:
        env = self.env
        while env.agents:
            agent = env.agent_selection
            if (name := str(agent)) not in self._players:
                raise TrainingError(f"The agent {agent!r} is not among the environment's possible_agents.")
            _, _, terminated, truncated, info = env.last(observe=False)
            terminated = calls.as_flag(terminated, "termination of an agent")
            has_ended = terminated or calls.as_flag(truncated, "truncation of an agent")
            is_side, info = name == self.side, calls.as_mapping(info, "info of an agent")
            if is_side:
                self.info = dict(info)
            if not has_ended:
                self._left.discard(name)
                self.turn, self.seen = name, self._players[name].read(env.observe(agent), info)
                if is_side and self.moves.get(name, 0) == limit:
                    self.turn, self.final = None, self.seen
                return
            if name in self._left:
                raise TrainingError(
                    f"{agent!r} has ended, but step(None) does not take it out of the environment's agents. "
                    "For such an agent, an AEC environment's step must call _was_dead_step."
                )
            if is_side and not terminated:
                self.final = self._players[name].read(env.observe(agent), info, is_final=True)
            self._left.add(name)
            self._pay(self._rewards.step(None))
        self.turn = None

    def _pay(self, rewards: Mapping[Any, float]) -> None:
        for agent, reward in rewards.items():
            if (name := str(agent)) in self._players:
                self.returns[name] = self.returns.get(name, 0.0) + reward
            if name == self.side:
                self.reward += reward


class _Rewards:
    """Finds what each step of a game pays, also to players that have left.

    The AEC API tells that twice: in `rewards`, and in the totals that `last()` gives. Games often keep only
    one of the two, or forget to clear one, and then `last()` pays twice.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._has_rewards, self._has_totals = env, False, False

    def totals(self) -> dict[Any, float]:
        return _numbers(self._env._cumulative_rewards)  # noqa: SLF001 (part of the AEC API)

    def step(self, action: Nest) -> dict[Any, float]:
        """Step the game. `action` is None for a player that leaves."""
        env = self._env
        mover, before, standing = env.agent_selection, self.totals(), dict(env.rewards)
        env.step(action)
        paid, after = _numbers(env.rewards), self.totals()
        check_names(paid, env.possible_agents, "rewards")
        if action is None:  # The last move's rewards may still stand.
            return {agent: reward for agent, reward in paid.items() if reward != standing.get(agent)}
        self._has_rewards |= any(paid.values())
        self._has_totals |= any(after.values())
        if not self._has_rewards:
            return {agent: after[agent] - (agent != mover) * before.get(agent, 0) for agent in after}
        for agent, total in after.items() if self._has_totals else ():
            sums = (paid.get(agent, 0) + earlier for earlier in (0, before.get(agent, 0)))
            if not any(math.isclose(total, one, rel_tol=1e-4, abs_tol=1e-6) for one in sums):
                raise InputError(
                    f"The rewards that the game's last() returns for {agent!r} do not add up to its "
                    "rewards, so it is not known which counts. In step, set the mover's _cumulative_rewards "
                    "to 0 and call _clear_rewards() first, and call _accumulate_rewards() last."
                )
        return paid


def _numbers(rewards: Mapping[Any, Any]) -> dict[Any, float]:
    return {agent: calls.as_reward(reward) for agent, reward in rewards.items()}
