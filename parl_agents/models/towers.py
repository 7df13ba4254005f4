"""The parts of the built-in model, and one pass through them."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.core.model import Model
from parl_agents.models.attention import AttentionEncoder
from parl_agents.models.layers import MLP, merge_time, side_by_side
from parl_agents.models.memory import MEMORIES
from parl_agents.settings.models import ModelSettings


class Tower(Model):
    def __init__(self, encoder: Any, memory: Recall | None, head: Any) -> None:
        super().__init__()
        self.encoder, self.memory, self.head = encoder, memory, head

    def forward(self, x: Nest) -> Any:
        return self.head(x if self.encoder is None else self.encoder(x))


class Recall(Model):
    """A memory, and a layer that joins what it gives with the present features."""

    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        super().__init__()
        self.core = MEMORIES[settings.memory](inputs, settings)
        self.join = MLP(inputs + self.core.width, settings.hidden_sizes[-1:], settings.activation)
        self.width = self.join.width

    def initial_state(self, batch: int) -> Nest:
        return self.core.initial_state(batch)

    def forward(self, x: Tensor, first: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        recalled, state = self.core(x.reshape([*first.shape, x.shape[-1]]), first, state)
        return self.join(side_by_side([x, merge_time(recalled)])), state


class Pass:
    """One pass through the model, on flat features: the state as it moves on, and what is seen on the way."""

    def __init__(self, first: Tensor | None, state: Nest) -> None:
        self.first, self.state = first, dict(state)
        self.info: dict[str, Tensor] = {}

    def encode(self, encoder: Any, x: Nest) -> Nest:
        if not isinstance(encoder, AttentionEncoder):
            return x if encoder is None else encoder(x)
        features, weights = encoder(x)
        if self.first is not None and "attention" not in self.info:  # The actor's comes first.
            self.info["attention"] = weights.reshape([*self.first.shape, *weights.shape[1:]])
        return features

    def recall(self, name: str, memory: Recall | None, x: Tensor) -> Tensor:
        if memory is not None:
            x, self.state[name] = memory(x, self.first, self.state[name])
        return x
