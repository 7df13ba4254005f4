"""Checks that an environment obeys its seed, by replaying the actions of episodes that a policy has played.

Only then do two policies meet the same episode under the same seed.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.data.rollout import ActionOutput, PolicyInput
from parl_agents.envs.environment import Environment
from parl_agents.training.evaluation import Played, StandIn, play


class _Step(NamedTuple):
    moves: dict[str, tuple[int, Nest]]
    """Maps each agent to the checksum of what it saw, and to its action."""
    outcome: int
    """The checksum of the rewards, and of the episode if it ends here."""


class _DivergedError(Exception):
    """A replay has met another observation than the policy did."""


class Trace:
    """Keeps the first `count` episodes that are played, one after another, in one parallel environment."""

    def __init__(self, count: int) -> None:
        self._count, self._episodes = count, [list[_Step]()]

    def add(self, step: Played) -> None:
        """Take a step of `play`."""
        if len(self._episodes) > self._count:
            return
        moves = {
            name: (
                _checksum((seen.obs, seen.action_mask)),
                nests.map_leaves(np.array, step.outputs[name].action),
            )
            for name, seen in step.seen.items()
        }
        self._episodes[-1].append(_Step(moves, _outcome(step)))
        if step.episodes:
            self._episodes.append([])

    def repeats(self, environment: Environment, seeds: Sequence[int]) -> bool:
        """Tell whether the episodes' seeds and actions lead to the same episodes again.

        The replay ends at the first difference, so an action is only ever sent where the policy chose it.
        """
        try:
            return all(_repeats(environment, seed, self._episodes[i]) for i, seed in enumerate(seeds))
        except _DivergedError:
            return False


def _repeats(environment: Environment, seed: int, steps: Sequence[_Step]) -> bool:
    player = StandIn(environment, lambda name, _: _Replayer([step.moves[name] for step in steps]))
    with contextlib.closing(play(player, environment, [seed], len(steps), greedy=True)) as playing:
        next(playing)
        return all(_outcome(new) == old.outcome for new, old in zip(playing, steps, strict=True))


class _Replayer:
    """Acts for one agent, as a fixed agent does."""

    def __init__(self, moves: Sequence[tuple[int, Nest]]) -> None:
        self._moves = iter(moves)

    def initial_state(self, batch: int) -> Nest:
        return ()

    def act(self, given: PolicyInput, greedy: bool) -> ActionOutput:
        seen, action = next(self._moves)
        if _checksum((given.obs, given.action_mask)) != seen:
            raise _DivergedError
        return ActionOutput(action, (), (), {})


def _outcome(step: Played) -> int:
    ended = [np.array([one.score, *one.info.values()]) for one in step.episodes.values()]
    return _checksum([*(one.reward for one in step.steps.values()), *ended])


def _checksum(arrays: Nest) -> int:
    return zlib.crc32(b"".join(np.asarray(leaf).tobytes() for leaf in nests.leaves(arrays)))
