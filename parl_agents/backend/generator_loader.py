"""A function of Paddle 2 that PARL's programs call, and that Paddle 3 keeps only in its private API."""

from __future__ import annotations

import paddle
from paddle.base import reader


def restore() -> None:
    """Give `paddle.io.DataLoader` its `from_generator` back, on which PARL's IMPALA example learns."""
    paddle.io.DataLoader.from_generator = staticmethod(reader.DataLoader.from_generator)
