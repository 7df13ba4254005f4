"""The global random streams of Paddle, NumPy and Python, as plain values."""

from __future__ import annotations

import random
from typing import Any

import numpy as np


def snapshot() -> dict[str, Any]:
    """Taken after each update, so the costly part is left to a function."""
    import paddle

    generators, python = paddle.get_rng_state(), random.getstate()

    def plain(generator: Any) -> list[Any]:
        *numbers, engine = generator.__getstate__()
        return [*numbers, np.array(engine, np.uint8)]

    return {
        "paddle": lambda: list(map(plain, generators)),
        "numpy": np.random.get_state(legacy=False),
        "python": lambda: [python[0], np.array(python[1]), python[2]],
    }


def restore(saved: dict[str, Any]) -> None:
    import paddle

    generators = []
    for present, (*numbers, engine) in zip(paddle.get_rng_state(), saved["paddle"], strict=False):
        kind: Any = type(present)
        generators.append(generator := kind.__new__(kind))
        generator.__setstate__((*numbers, engine.tolist()))
    if len(generators) == len(paddle.get_rng_state()):  # Not so after a move to another kind of device.
        paddle.set_rng_state(generators)
    np.random.set_state(saved["numpy"])
    version, state, gaussian = saved["python"]
    random.setstate((version, tuple(state.tolist()), gaussian))
