"""What the built-in models have in common."""

from __future__ import annotations

from typing import ClassVar

from paddle import nn

from parl_agents.backend.onednn.sequential import allow_bfloat16
from parl_agents.core.model import Model
from parl_agents.models.attention import AttentionEncoder
from parl_agents.settings.models import NetworkSettings


class BuiltIn(Model):
    """Made from the spaces and from keywords, which are the settings of its `settings_class`."""

    settings_class: ClassVar[type[NetworkSettings]]

    def _complete(self, settings: NetworkSettings, foreign: object = None) -> None:
        """Once all layers are there. `foreign` is a part that the user gave."""
        self.raw_inputs = list(filter(None, entity_sets(self).values()))
        self.own_kinds = {type(layer) for layer in self.sublayers()} if foreign is None else set()
        if settings.precision == "mixed":
            allow_bfloat16(self)


def entity_sets(model: nn.Layer) -> dict[str, str | None]:
    """The path of each set of entities that the model attends to, with the path of its mask or None."""
    attending = [layer for layer in model.sublayers() if isinstance(layer, AttentionEncoder)]
    return {path: mask for layer in attending for path, mask in layer.sets.items()}


def declares_compilable(one: object) -> bool:
    """Each class speaks for itself, since a subclass may do in Python what a graph would miss."""
    return bool(vars(type(one)).get("compilable"))


def is_compilable(model: nn.Layer) -> bool:
    """A built-in model is not once the user has put other kinds of layer into it."""
    is_as_built = (
        not isinstance(model, BuiltIn) or {type(one) for one in model.sublayers()} <= model.own_kinds
    )
    return declares_compilable(model) and is_as_built
