"""Scripted opponents for PettingZoo's tic-tac-toe and Connect Four. They choose at random among equals."""

import functools

import numpy as np

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def perfect(obs):
    """Tic-tac-toe, by minimax."""
    own, other = (frozenset(np.flatnonzero(obs["observation"][:, :, k]).tolist()) for k in (0, 1))
    values = {cell: -_value(other, own | {cell}) for cell in np.flatnonzero(obs["action_mask"]).tolist()}
    return np.random.choice([cell for cell in values if values[cell] == max(values.values())])


@functools.cache
def _value(own, other):
    """For the player to move."""
    if any(other.issuperset(line) for line in LINES):
        return -1
    return max((-_value(other, own | {cell}) for cell in set(range(9)) - own - other), default=0)


def takes_and_blocks(obs):
    """Connect Four: it wins if it can, else blocks the other's winning move, and else plays at random."""
    board, columns = obs["observation"], np.flatnonzero(obs["action_mask"]).tolist()
    rows = {column: np.flatnonzero(~board[:, column].any(1))[-1] for column in columns}
    for k in (0, 1):
        if winning := [column for column in columns if _makes_four(board[:, :, k], rows[column], column)]:
            return np.random.choice(winning)
    return np.random.choice(columns)


def _makes_four(discs, row, column):
    def run(down, right):
        r, c = row + down, column + right
        count = 0
        while 0 <= r < 6 and 0 <= c < 7 and discs[r, c]:
            r, c, count = r + down, c + right, count + 1
        return count

    return any(run(d, r) + run(-d, -r) >= 3 for d, r in ((0, 1), (1, 0), (1, 1), (1, -1)))
