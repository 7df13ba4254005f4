"""Self-play: the agent of a turn-based game, its pool of earlier policies, and its Elo rating."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from parl_agents.agents.acting import ActingAgent
from parl_agents.agents.team import Roster, TeamAgent
from parl_agents.core.weights import Weights
from parl_agents.data.rollout import Episode, Experience

_PREFIX = "opponent_pool/"
_K = 8.0
"""Elo's K: the most that one game moves the rating."""
_GAMES = 50
"""Rated games against one opponent, after which the next is drawn."""
_COUNTERS = ("number", "_member", "_games", "_interval", "_wait")


class SelfPlayAgent(TeamAgent):
    """A team whose agents take turns. A policy learns from one of them in each game.

    With a `pool`, some of its games are against its earlier selves.
    """

    def __init__(self, roster: Roster, pool: OpponentPool | None) -> None:
        super().__init__(roster)
        self.pool, self.sides = pool, len(self.policy_of)
        for policy in self.policies.values():
            policy.members = 1

    def update(self, experience: Experience) -> dict[str, float]:
        if self.pool:
            self.pool.update(experience.episodes)
            self.rating = self.pool.rating
        return super().update(experience)

    def actor_weights(self) -> Weights:
        return self.get_weights() | (self.pool.get_weights() if self.pool else {})

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        if self.pool and any(key.startswith(_PREFIX) for key in weights):
            self.pool.set_weights(weights)
        super().set_weights({key: array for key, array in weights.items() if not key.startswith(_PREFIX)})

    def get_state(self) -> Weights:
        return super().get_state() | (self.pool.get_state() if self.pool else {})

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        if self.pool:
            self.pool.set_state(state)


def expected_score(rating: float, other: float) -> float:
    """Return the expected score in Elo's model, in which a win scores 1 and a draw 1/2."""
    return 1 / (1 + 10 ** ((other - rating) / 400))


class OpponentPool:
    """Keeps snapshots of the `learners`, spread evenly over the run. One at a time is loaded into `policies`.

    A snapshot keeps the rating that the learners had then. The first, before any learning, has 0.
    """

    def __init__(
        self,
        learners: Mapping[str, ActingAgent],
        policies: Mapping[str, ActingAgent],
        size: int,
        share: float,
    ) -> None:
        self._learners, self.policies, self._size, self.share = learners, policies, size, share
        self._snapshots: list[Weights] = []
        self._ratings: list[float] = []
        self.rating: float | None = None
        """None until a game has had a winner, as in a cooperative game none has."""
        self.number = 0
        """Counts the opponents that were drawn. While it is 0, there is none."""
        self._member, self._games = 0, 0
        self._interval, self._wait = 1, 0
        """In draws: between snapshots, and until the next."""

    def update(self, episodes: Sequence[Episode]) -> None:
        """Rate these games, before the learners learn from them, and draw a new opponent if one is due."""
        for episode in episodes:
            if episode.opponent == self.number and episode.outcome is not None:
                self._games += 1
                if episode.outcome or self.rating is not None:
                    rating = self.rating or 0.0
                    expected = expected_score(rating, self._ratings[self._member])
                    self.rating = rating + _K * ((episode.outcome + 1) / 2 - expected)
        if self._games >= _GAMES or not self._snapshots:
            self._keep_if_due()
            self._member = np.random.randint(len(self._snapshots))
            self.number, self._games = self.number + 1, 0
            _load(self.policies, self._snapshots[self._member])

    def get_weights(self) -> Weights:
        """Return what actors need: the opponent that is loaded."""
        return _under(_PREFIX, _weights(self.policies) | {"number": np.array(self.number)})

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Take what `get_weights` gave."""
        own = _from(_PREFIX, weights)
        if (number := int(own["number"])) != self.number:
            self.number = number
            _load(self.policies, own)

    def get_state(self) -> Weights:
        """Return all snapshots, ratings and counters, for a checkpoint."""
        state = {
            "counters": np.array([getattr(self, name) for name in _COUNTERS], np.int64),
            "ratings": np.array(self._ratings),
            "rating": np.array([] if self.rating is None else [self.rating]),
        }
        for k, snapshot in enumerate(self._snapshots):
            state |= _under(f"{k}/", snapshot)
        return _under(_PREFIX, state)

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Take what `get_state` gave."""
        if not (own := _from(_PREFIX, state)):  # The run had no pool so far, so this one begins empty.
            return
        vars(self).update(zip(_COUNTERS, own["counters"].tolist(), strict=True))
        self._ratings, self.rating = own["ratings"].tolist(), next(iter(own["rating"].tolist()), None)
        self._snapshots = [_from(f"{k}/", own) for k in range(len(self._ratings))]
        if self._snapshots:
            _load(self.policies, self._snapshots[self._member])

    def _keep_if_due(self) -> None:
        """A full pool drops every second snapshot, and takes new ones half as often."""
        if not self._wait:
            if len(self._snapshots) >= self._size:
                self._snapshots, self._ratings = self._snapshots[::2], self._ratings[::2]
                self._interval *= 2
            self._snapshots.append({key: array.copy() for key, array in _weights(self._learners).items()})
            self._ratings.append(self.rating or 0.0)
            del self._snapshots[: -self._size], self._ratings[: -self._size]
            self._wait = self._interval
        self._wait -= 1


def _weights(policies: Mapping[str, ActingAgent]) -> Weights:
    each = (_under(f"{k}/", policy.get_weights()) for k, policy in enumerate(policies.values()))
    return {key: array for weights in each for key, array in weights.items()}


def _load(policies: Mapping[str, ActingAgent], weights: Weights) -> None:
    for k, policy in enumerate(policies.values()):
        policy.set_weights(_from(f"{k}/", weights))


def _under(prefix: str, arrays: Mapping[str, np.ndarray]) -> Weights:
    return {prefix + key: array for key, array in arrays.items()}


def _from(prefix: str, arrays: Mapping[str, np.ndarray]) -> Weights:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
