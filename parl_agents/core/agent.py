"""The Agent layer: NumPy in, NumPy out."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from parl_agents.core.bases import AgentBase
from parl_agents.core.model import Weights, get_weights, set_weights
from parl_agents.core.weight_files import read_weights
from parl_agents.errors import InputError


class Agent(AgentBase):
    """Stands between an environment's arrays and an algorithm's tensors."""

    _were_training: list[paddle.nn.Layer] | None = None

    def __init__(self, algorithm: Any) -> None:
        self.alg = algorithm
        self.training = True

    def get_weights(self) -> Weights:
        """A copy of all that acting needs."""
        return self.alg.get_weights()

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Take what `get_weights` gave."""
        self.alg.set_weights(weights)

    def save(self, save_path: str | os.PathLike[str], model: paddle.nn.Layer | None = None) -> None:
        """Write the weights, or those of `model`, in Paddle's format, as PARL does."""
        weights = self.get_weights() if model is None else get_weights(model)
        paddle.save(weights, os.fspath(save_path))

    def restore(self, save_path: str | os.PathLike[str], model: paddle.nn.Layer | None = None) -> None:
        """Read what `save` wrote, here or in PARL. Only arrays are read, so the file can run no code."""
        weights = read_weights(save_path)
        if model is None:
            self.set_weights(weights)
        else:
            set_weights(model, weights)

    def save_inference_model(
        self,
        save_path: str | os.PathLike[str],
        input_shape_list: Sequence[Sequence[int | None]],
        input_dtype_list: Sequence[str],
        model: paddle.nn.Layer | None = None,
    ) -> None:
        """Write the model's `forward` for `paddle.jit.load`. The agent's preprocessing is not in it."""
        model = self.alg.model if model is None else model
        if type(model).forward is paddle.nn.Layer.forward:
            raise InputError(f"{type(model).__name__} needs a forward method to be saved for inference.")
        if len(input_shape_list) != len(input_dtype_list):
            raise InputError("save_inference_model needs one dtype for each input shape.")
        inputs = list(map(paddle.static.InputSpec, input_shape_list, input_dtype_list))
        paddle.jit.save(model, os.fspath(save_path), inputs)

    def train(self) -> None:
        """Put layers such as dropout into train mode. After `eval`, only those that were in it before."""
        if self._were_training is None:
            self.alg.model.train()
        for layer in self._were_training or ():
            layer.training = True
        self.training, self._were_training = True, None

    def eval(self) -> None:
        """Put layers such as dropout into eval mode."""
        if self._were_training is None:
            self._were_training = [
                layer for layer in self.alg.model.sublayers(True) if layer.training
            ] or None
        self.alg.model.eval()
        self.training = False
