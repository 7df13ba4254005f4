"""A target network."""

from __future__ import annotations

import copy
from typing import Any

import paddle
from paddle import nn

from parl_agents.backend import modes
from parl_agents.backend.flat import MovingAverage


class TargetNetwork(nn.Layer):
    """A copy of a model, with its methods, that stays in eval mode and gets no gradient."""

    _average: MovingAverage | None

    def __init__(self, source: nn.Layer) -> None:
        super().__init__()
        self.__dict__.update(_source=source, _pairs=[])  # Not as parts of this layer.
        self.rebuild()

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs)

    @paddle.no_grad()
    def soft_update(self, tau: float) -> None:
        """Polyak averaging: θ' ← τθ + (1 - τ)θ'. Running statistics and frozen weights are copied."""
        if self._average is None:
            self._average = MovingAverage([pair for pair in self._pairs if not pair[1].stop_gradient])
        self._average.update(tau)
        for own, source in self._copied:
            paddle.assign(source, own)

    def rebuild(self) -> None:
        """After the source's layers have changed. Weights that it still has keep their averages."""
        earlier, model = {id(source): own for own, source in self._pairs}, copy.deepcopy(self._source)
        modes.set_training(modes.layers_in([model]), False)
        pairs = list(zip(modes.tensors_in([model]), modes.tensors_in([self._source]), strict=True))
        for own, source in pairs:
            own.stop_gradient = True
            if id(source) in earlier:
                own.set_value(earlier[id(source)].clone())
        self.model = model
        self.__dict__.update(
            _pairs=pairs, _copied=[pair for pair in pairs if pair[1].stop_gradient], _average=None
        )

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.model.state_dict(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.model, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_average": None}
