"""Credits what an agent is paid after it has left an episode to its last step, as when its team wins."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.data.rollout import Rollout


class _HeldStep(NamedTuple):
    row: Nest
    """Its entry of each time-major array."""
    state: Nest
    final: Nest
    """The last observation, state and mask, if it was truncated."""


class LateRewards:
    """Moves one agent's late rewards to its last step, also from one rollout to the next.

    The reward may come after the rollout with the last step has been learned from. So once the environment
    has been seen to pay that late, a last step is held back until its episode is over or the agent returns.
    It is then handed over in a later rollout's first row, which the absent agent leaves free.

    A learner that takes the steps of all agents side by side cannot let one wait. Unless steps `may_wait`,
    such a reward stays in the step that paid it, and the team's value carries it back.
    """

    def __init__(self, may_wait: bool) -> None:
        self._may_wait, self._holds_back = may_wait, False
        self._held: dict[int, _HeldStep] = {}

    def credit(self, rollout: Rollout, states: Sequence[Nest], over: Sequence[np.ndarray]) -> Rollout:
        """Return the rollout with its late rewards moved.

        `states` has the recurrent state before each step, and `over` marks the episodes that each step ended.
        """
        if not (self._holds_back or rollout.reward[~rollout.valid].any()):
            return rollout
        self._holds_back = self._may_wait
        r = dataclasses.replace(rollout, state=nests.map_leaves(np.array, rollout.state))
        cut = (r.final_obs, r.final_state, r.final_mask)
        finals = {(t, i): nests.index(cut, n) for n, (t, i) in enumerate(np.argwhere(r.truncated).tolist())}
        for i in range(r.valid.shape[1]):
            if held := self._held.pop(i, None):
                paid = r.reward[0, i]
                _put(_rows(r), (0, i), held.row)
                _put(r.state, i, held.state)
                r.reward[0, i] += paid
                finals |= {(0, i): held.final} if held.final else {}
            last = self._add_to_last_steps(r, i, over)
            if self._holds_back and last is not None and (r.terminated[last, i] or r.truncated[last, i]):
                state = nests.index(states[last] if last else r.state, i)
                self._held[i] = _take_out(r, last, i, state, finals)
        obs, state, mask = nests.stack([finals[cell] for cell in sorted(finals)]) if finals else (None,) * 3
        return dataclasses.replace(r, final_obs=obs, final_state=state, final_mask=mask)

    def _add_to_last_steps(self, r: Rollout, i: int, over: Sequence[np.ndarray]) -> int | None:
        """Move the rewards of one column. Returns the agent's last step in the episode that is still open."""
        last = None
        for t, is_valid in enumerate(r.valid[:, i]):
            if is_valid:
                last = t
            elif last is not None or self._may_wait:
                if last is not None:
                    r.reward[last, i] += r.reward[t, i]
                r.reward[t, i] = 0
            if over[t][i]:
                last = None
        return last


def _rows(r: Rollout) -> Nest:
    return r.obs, r.first, r.action_mask, r.action, r.reward, r.terminated, r.truncated, r.valid, r.extras


def _put(arrays: Nest, where: Any, values: Nest) -> None:
    nests.map_leaves(lambda array, value: array.__setitem__(where, value), arrays, values)


def _take_out(r: Rollout, t: int, i: int, state: Nest, finals: dict[tuple[int, int], Nest]) -> _HeldStep:
    """Leave the agent absent at this step. The step before it then bootstraps, as at a time limit."""
    row, state = nests.map_leaves(np.array, (nests.index(_rows(r), (t, i)), state))
    held = _HeldStep(row, state, finals.pop((t, i), None))
    if t and not (r.terminated[t - 1, i] or r.truncated[t - 1, i]):
        r.truncated[t - 1, i], finals[t - 1, i] = True, (row[0], state, row[2])
    r.valid[t, i], r.reward[t, i], r.truncated[t, i] = False, 0, False
    r.first[t, i] = r.terminated[t, i] = True
    return held
