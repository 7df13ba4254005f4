"""Joins the rollouts of several agents into one, in which each step is the whole team's."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, Tuple

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.data.ring_storage import MASK, OMITTED, Fields
from parl_agents.data.rollout import EXPLORED, Rollout
from parl_agents.envs.observations import ALL_OBSERVATIONS, STATE, Views
from parl_agents.preprocessors import actions


class JointView:
    """Presents the N agents in `names` as one, with rewards [T, B, N] and their actions side by side.

    A joint observation has each agent's entry in `views` and `masks`, and the flags `present` and `first`.
    The spaces that are passed are the environment's, and `make_views` makes its observations.
    """

    def __init__(self, observation_space: Any, action_space: Any, names: Sequence[str], make_views: Views):
        views = self.view_spaces = Tuple([observation_space[name] for name in names])
        action_spaces = self.action_spaces = Tuple([action_space[name] for name in names])
        self._names, self._make_views = names, make_views
        masks = self._masks = Tuple([MultiBinary(spaces.options(space) or 1) for space in action_spaces])
        flags = [(name, MultiBinary(len(views))) for name in ("present", "first")]
        self.observation_space = Dict([("views", views), ("masks", masks), *flags])
        self.action_space = Box(-np.inf, np.inf, (sum(map(spaces.size, action_spaces)),))
        keys = views[0].spaces if isinstance(views[0], Dict) else ()
        self._shared = next((key for key in (STATE, ALL_OBSERVATIONS) if key in keys), None)
        self._is_derived = self._shared == ALL_OBSERVATIONS and len(names) == len(observation_space)

    @property
    def forms(self) -> Fields:
        """The replay buffer's fields that differ from the spaces. What all agents see is stored once."""
        forms: Fields = {"reward": ((len(self._names),), np.float32)}
        for k, view in enumerate(self.view_spaces):
            forms[f"obs/masks/{k}"] = MASK
            if self._shared and (k or self._is_derived):
                shared = spaces.as_nest(view[self._shared])
                forms |= dict.fromkeys(nests.named_leaves(shared, f"obs/views/{k}/{self._shared}"), OMITTED)
        return forms

    def restored(self, obs: Nest) -> Nest:
        """Complete a batch from the buffer with its masks, and with what all agents see.

        That shared key is filled in the first view alone. In the other views it has no rows.
        """
        batch, views = obs["present"].shape[:-1], list(obs["views"])
        if self._is_derived:
            views[0] = views[0] | {ALL_OBSERVATIONS: self._all_observations(obs).reshape(*batch, -1)}
        if self._shared:
            empty = {self._shared: spaces.blank(self.state(self.view_spaces), 0)}
            views[1:] = [view | empty for view in views[1:]]
        masks = [
            mask if mask.size else np.ones((*batch, spaces.size(space)), bool)
            for mask, space in zip(obs["masks"], self._masks, strict=True)
        ]
        return obs | {"views": tuple(views), "masks": tuple(masks)}

    def private(self, views: Any) -> tuple[Any, ...]:
        """Return the views without the key that all agents see, which is for the central network."""
        if self._shared is None:
            return views
        return tuple({key: part for key, part in view.items() if key != self._shared} for view in views)

    def state(self, views: Any) -> Any:
        """Return what centralised training sees of the views or their spaces: the shared key, or all."""
        return views if self._shared is None else views[0][self._shared]

    def split(self, action: np.ndarray) -> list[np.ndarray]:
        """Split a batch of joint actions into each agent's."""
        parts = np.split(action, np.cumsum([spaces.size(space) for space in self.action_spaces[:-1]]), 1)
        pairs = zip(self.action_spaces, parts, strict=True)
        return [part[:, 0].astype(np.int64) if spaces.options(space) else part for space, part in pairs]

    def join(self, rollouts: Sequence[Rollout]) -> Rollout:
        """Join one rollout for each agent. An episode ends with the environment's, or with no agent left."""

        def stacked(name: str) -> np.ndarray:
            return np.stack([getattr(one, name) for one in rollouts], -1)

        acted, is_cut, first = stacked("valid"), stacked("truncated"), stacked("first")
        remains = np.stack([one.extras["present"] for one in rollouts], -1)
        ends = acted.any(-1) & (rollouts[0].extras["over"] | ~remains.any(-1))
        truncated, present = ends & is_cut.any(-1), np.concatenate([acted, remains[-1:]])
        obs = self._observed([(one.obs, one.action_mask) for one in rollouts], present, first)
        action = np.concatenate(
            [one.action.reshape(*ends.shape, -1) for one in rollouts], -1, dtype=np.float32
        )
        extras: dict[str, Nest] = {"state": tuple(one.extras.get("state", ()) for one in rollouts)}
        if EXPLORED in rollouts[0].extras:
            extras[EXPLORED] = (np.stack([one.extras[EXPLORED] for one in rollouts], -1) & acted).any(-1)
        return Rollout(
            obs,
            first.all(-1),
            action,
            stacked("reward"),
            ends & ~truncated,
            truncated,
            acted.any(-1),
            extras,
            final_obs=self._final(rollouts, truncated, is_cut[truncated]) if truncated.any() else None,
            origin=rollouts[0].origin,
        )

    def _all_observations(self, obs: Nest) -> np.ndarray:
        """Rebuild all agents' observations as the environment showed them, with the batch axes merged."""
        axes, make = obs["present"].ndim - 1, self._make_views
        own, present = nests.map_leaves(
            lambda leaf: leaf.reshape(-1, *leaf.shape[axes:]),
            (list(map(make.own, obs["views"])), obs["present"]),
        )
        own, present = (dict(zip(self._names, each, strict=True)) for each in (own, present.T))
        return make(own, present, None)[self._names[0]][ALL_OBSERVATIONS]

    def _final(self, rollouts: Sequence[Rollout], truncated: np.ndarray, present: np.ndarray) -> Nest:
        """Return the joint observations at time limits, where the agents that were truncated are present."""
        seen = []
        for one, space, is_there in zip(rollouts, self.view_spaces, present.T, strict=True):
            mask = None if one.action_mask is None else np.ones_like(one.action_mask[:-1][truncated])
            seen.append((spaces.blank(space, len(present)), mask))
            finals = nests.leaves((one.final_obs, one.final_mask))
            for leaf, final in zip(nests.leaves(seen[-1]), finals, strict=False):
                leaf[is_there] = final[truncated[one.truncated]]
            if self._shared:  # Only the first view's is stored, and that agent may be absent.
                first_view, view = seen[0][0][self._shared], seen[-1][0][self._shared]
                for leaf, own in zip(nests.leaves(first_view), nests.leaves(view), strict=True):
                    leaf[is_there] = own[is_there]
        return self._observed(seen, present, np.zeros_like(present))

    def _observed(self, seen: Sequence[tuple[Nest, Any]], present: np.ndarray, first: np.ndarray) -> Nest:
        """Join each agent's observation and mask. The mask of an absent agent allows every action."""
        masks = []
        for k, (space, (obs, mask)) in enumerate(zip(self.action_spaces, seen, strict=True)):
            is_absent = ~present[..., k, None]
            allowed = actions.allowed(space, obs, mask, present.ndim - 1) if spaces.options(space) else True
            masks.append(allowed | is_absent)
        return {
            "views": tuple(obs for obs, _ in seen),
            "masks": tuple(masks),
            "present": present,
            "first": first,
        }


def by_member(rollout: Rollout, members: int) -> list[Rollout]:
    """Split what `Rollout.join` made of the rollouts of `members` agents into those again."""
    width, columns = rollout.valid.shape[1] // members, rollout.truncated.nonzero()[1]
    return [
        rollout.select(
            operator.itemgetter(np.s_[:, k * width : (k + 1) * width]),
            operator.itemgetter(np.s_[k * width : (k + 1) * width]),
            operator.itemgetter(columns // width == k),
        )
        for k in range(members)
    ]
