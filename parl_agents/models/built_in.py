"""What the built-in models have in common."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from parl_agents.backend.onednn.sequential import allow_bfloat16
from parl_agents.core.model import Model
from parl_agents.models.encoders import has_images
from parl_agents.settings.models import NetworkSettings

_MOST_TRACED_WEIGHTS = 1_000_000
"""A larger model gains nothing by a graph."""


class BuiltIn(Model):
    """Made from the spaces and from settings. Parts of the observation in `critic_only` may be left out."""

    settings_class: ClassVar[type[NetworkSettings]]
    critic_only: tuple[str, ...] = ()

    def _complete(self, settings: NetworkSettings) -> None:
        """Once all layers are there."""
        self.raw_inputs = [mask for layer in self.sublayers() for mask in getattr(layer, "masks", ())]
        if settings.precision == "mixed":
            allow_bfloat16(self)

    @property
    def _traceable(self) -> bool:
        """Whether a static graph is sure to do what this model does, and to be faster."""
        parts = self._own_code()
        return (
            all(type(part).__module__.startswith(("parl_agents.", "paddle.")) for part in parts)
            and not any(map(has_images, parts))
            and all(parameter.place.is_cpu_place() for parameter in self.parameters())
            and sum(math.prod(parameter.shape) for parameter in self.parameters()) <= _MOST_TRACED_WEIGHTS
        )

    def _own_code(self) -> list[Any]:
        """All objects whose methods run in a pass."""
        return self.sublayers(include_self=True)
