"""Chooses the base classes: PARL's own where PARL imports, plain ones elsewhere.

Our subclasses implement all other methods themselves, so they behave the same on either.
"""

from __future__ import annotations

import logging
from typing import Any

import paddle

from parl_agents._runtime import tune_process


class _Plain:
    """What PARL's Algorithm and Agent leave for a subclass to define."""

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def _choose() -> tuple[Any, Any, Any]:
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # PARL logs the command line and its backend as it loads.
    try:
        from parl.core.paddle import Agent, Algorithm, Model
    except Exception:  # A missing PARL, and every way in which its old dependencies fail.
        return paddle.nn.Layer, _Plain, _Plain
    finally:
        logging.disable(silenced)
    return Model, Algorithm, Agent


ModelBase: Any
AlgorithmBase: Any
AgentBase: Any
ModelBase, AlgorithmBase, AgentBase = _choose()
tune_process()
