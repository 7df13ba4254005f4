"""PettingZoo's turn-based (AEC) games, as seen from the learner's side of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs import batching, copies, masks, results
from parl_agents.envs.environment import Environment
from parl_agents.envs.figures import Figures
from parl_agents.envs.parallel_vector import check_names
from parl_agents.envs.vector import EnvStep, MultiAgentVectorEnv, Observed
from parl_agents.errors import InputError, TrainingError


class Opponents(Protocol):
    """They move for all players but the learner's."""

    def begin(self, game: int) -> None:
        """A new game opens in this copy."""

    def act(self, player: str, games: np.ndarray, observed: Observed, first: np.ndarray) -> Nest:
        """The actions of `player` in these copies. `first` marks its first move of a game."""


class Result(NamedTuple):
    """Of a game."""

    side: str
    """The player for which the learner moved."""
    returns: dict[str, float]


class TurnBasedVector(MultiAgentVectorEnv):
    """In each game the learner takes one side, the next one each time, and `opponents` take the others.

    A step lasts from the learner's move to its next turn, and its reward is all that arrives meanwhile.
    `columns` gives, for each side that it takes, the agent under whose name the steps come and go, so
    that the players of one policy fill one batch. `first_side` is the index of the first copy's first.
    """

    def __init__(
        self,
        environment: Environment,
        make: Callable[[], Any],
        seeds: Sequence[int],
        columns: Mapping[str, str],
        opponents: Opponents,
        step_limit: int | None = None,
        first_side: int = 0,
    ) -> None:
        self._seeds, self._limit = seeds, step_limit
        self._figures = Figures(environment.settings.log_info, environment.warn)
        self._columns, self._opponents = columns, opponents
        self._players = {name: _Player(environment, name) for name in environment.agents}
        self._games = [_Game(env, self._players) for env in copies.make_all(make, len(seeds))]
        self._sides = first_side + np.arange(len(seeds))
        self.ended: dict[int, Result] = {}
        """By copy, the games that ended in the last step."""

    def reset_all(self) -> dict[str, Observed]:
        self._begin(dict(enumerate(self._seeds)))
        return self._observed()

    def step_all(self, actions: Mapping[str, Nest], active: np.ndarray | None = None) -> dict[str, EnvStep]:
        games, present = self._games, self._present
        stepped = range(len(games)) if active is None else np.flatnonzero(active).tolist()
        for i in stepped:
            if games[i].turn:  # Else it ended before the learner's first turn, and this step only counts it.
                games[i].move(nests.index(actions[self._columns[games[i].side]], i), self._limit)
        self._let_others_move(stepped)

        reward, (over, cut) = np.zeros(len(games)), np.zeros((2, len(games)), bool)
        for i in stepped:
            reward[i], over[i], cut[i] = games[i].reward, not games[i].turn, games[i].final is not None
        batching.check_rewards(reward)
        self.ended = {i: self.result(i) for i in stepped if over[i]}
        finals = [game.final for game in games]
        info = {i: self._figures(games[i].info) for i in self.ended}
        self._begin(dict.fromkeys(self.ended))

        steps = {}
        for name, observed in self._observed().items():
            truncated = cut & present[name]
            last = [finals[i] for i in np.flatnonzero(truncated)]
            final = self._players[name].batch(last) if last else ()
            terminated = (over | ~present[name]) & ~truncated
            steps[name] = EnvStep(observed, reward * present[name], terminated, truncated, over, *final)
        return {name: step._replace(info=info) for name, step in steps.items()}

    def result(self, i: int) -> Result:
        """As the game stands."""
        return Result(self._games[i].side, self._games[i].returns)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return copies.call([game.env for game in self._games], name, args, kwargs)

    def close(self) -> None:
        for game in self._games:
            game.env.close()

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
        return {
            name: self._players[name].observed([game.seen for game in self._games], present)
            for name, present in self._present.items()
        }


class _Player:
    """Reads what one player sees: an observation, and perhaps a mask beside it."""

    def __init__(self, environment: Environment, name: str) -> None:
        space, action_space = environment.observation_space[name], environment.action_space[name]
        self._observations = batching.Observations(space, name)
        self._masks = masks.Masks(action_space, name)
        self._has_masks = bool(environment.masked_agents) and spaces.options(action_space) > 0
        self._blank = nests.index(spaces.blank(space, 1), 0), None

    def read(self, obs: Nest, info: Mapping[str, Any], is_final: bool) -> tuple[Nest, Any]:
        return self._observations.copy(obs), self._masks.copy(masks.in_info(info), is_final)

    def batch(self, seen: Sequence[Any]) -> tuple[Nest, np.ndarray | None]:
        obs, given = zip(*seen, strict=True)
        return self._observations.batch(obs), self._masks.batch(given, self._has_masks)

    def observed(self, seen: Sequence[Any], present: np.ndarray | None = None) -> Observed:
        if present is not None:
            seen = [one if is_there else self._blank for one, is_there in zip(seen, present, strict=True)]
        self._masks.check(*(batch := self.batch(seen)), present)
        return Observed(*batch, present)


class _Game:
    """One copy. It rests only where a player has to move, or at its end."""

    side: str
    turn: str | None
    """The player to move, or None at the end."""
    seen: Any = None
    """By that player."""
    reward: float
    """The side's, since its last move."""
    final: Any
    """What the side saw last, if it was truncated."""
    info: Mapping[str, Any]
    """The side's last."""

    def __init__(self, env: Any, players: Mapping[str, _Player]) -> None:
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
        """With a `limit`, the game is truncated after that many of the side's moves."""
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
            terminated = results.flag(terminated, "termination of an agent")
            has_ended = terminated or results.flag(truncated, "truncation of an agent")
            is_side, info = name == self.side, results.mapping(info, "info of an agent")
            if is_side:
                self.info = dict(info)
            if not has_ended:
                self._left.discard(name)
                self.turn, self.seen = name, self._players[name].read(env.observe(agent), info, False)
                if is_side and self.moves.get(name, 0) == limit:
                    self.turn, self.final = None, self.seen
                return
            if name in self._left:
                raise TrainingError(
                    f"{agent!r} has ended, but step(None) does not take it out of the environment's agents. "
                    "For such an agent, an AEC environment's step must call _was_dead_step."
                )
            if is_side and not terminated:
                self.final = self._players[name].read(env.observe(agent), info, True)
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
                    f"What the game's last() pays {agent!r} does not add up to its rewards, so it is not "
                    "known which counts. In step, set the mover's _cumulative_rewards to 0 and call "
                    "_clear_rewards() first, and call _accumulate_rewards() last."
                )
        return paid


def _numbers(rewards: Mapping[Any, Any]) -> dict[Any, float]:
    return {agent: results.reward(reward) for agent, reward in rewards.items()}
