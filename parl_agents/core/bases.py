"""Chooses the base classes: PARL's own where PARL imports, plain ones elsewhere.

Our subclasses implement all other methods themselves, so they behave the same on either.
"""

from __future__ import annotations

from typing import Any

import paddle

from parl_agents._runtime import forking, silent_logs, without_scipy_signal


class _Plain:
    """What PARL's Algorithm and Agent leave for a subclass to define."""

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def _choose() -> tuple[Any, Any, Any]:
    try:
        with silent_logs(), forking(), without_scipy_signal():
            from parl.core.paddle import Agent, Algorithm, Model
    except Exception:  # A missing PARL, and every way in which its old dependencies fail.
        return paddle.nn.Layer, _Plain, _Plain
    return Model, Algorithm, Agent


ModelBase: Any
AlgorithmBase: Any
AgentBase: Any
ModelBase, AlgorithmBase, AgentBase = _choose()
