"""The Algorithm layer: losses."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import paddle

from parl_agents.core.bases import AlgorithmBase
from parl_agents.core.model import Weights, get_weights, set_weights
from parl_agents.errors import InputError


class Algorithm(AlgorithmBase):
    """Acts with a model and improves it. Tensors go in, and tensors come out."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        if not isinstance(model, paddle.nn.Layer):
            raise InputError(f"A model must be a pa.Model or a Paddle layer, not a {type(model).__name__}.")
        self.model = model

    def get_weights(self) -> Weights:
        """A copy of the model's weights."""
        return get_weights(self.model)

    def set_weights(self, params: Mapping[str, np.ndarray]) -> None:
        """Take what `get_weights` gave."""
        set_weights(self.model, params)
