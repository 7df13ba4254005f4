"""The layers for sets of entities: attention over them, and a pointer that picks one."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from gymnasium.spaces import Discrete
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.errors import InputError
from parl_agents.models.layers import MLP, POLICY_GAIN, Attention, as_vectors, each_item, linear, side_by_side
from parl_agents.preprocessors.sets import ALLOWED, find_sets, pointed_set
from parl_agents.settings.models import NetworkSettings


class _Inputs(NamedTuple):
    """An observation, taken apart. The dicts go by the path of each set."""

    query: Tensor
    entities: dict[str, Tensor]
    exists: dict[str, Tensor]


class _Reader:
    """Takes an observation apart into its sets, and a query of all other fields.

    With a pointer, no input may have a width that depends on the number of entities. So each entity of that
    set gets its own entry of an `action_mask` as a feature, and the query gets the other entries. The query
    also gets the number of entities to pick from, which attention's averages hide.
    """

    def __init__(self, space: Any, settings: NetworkSettings) -> None:
        fields, self.sets = nests.named_leaves(spaces.as_nest(space), "obs"), find_sets(space)
        key = getattr(settings, "pointer", None)
        self.pointed = None if key is None else pointed_set(self.sets, key)
        self.slots = fields[self.pointed].shape[0] if self.pointed else 0
        apart = {*self.sets, *self.sets.values(), *([ALLOWED] if self.pointed else [])}
        self._query = {path: fields[path] for path in fields if path not in apart}
        self.widths = {path: fields[path].shape[1] for path in self.sets}
        self.query_width = sum(map(spaces.width, self._query.values())) + bool(self.pointed)
        self._has_mask = bool(self.pointed) and ALLOWED in fields
        if self.pointed and self._has_mask:
            self._others = spaces.size(fields[ALLOWED]) - self.slots
            if len(fields[ALLOWED].shape) != 1 or self._others < 0:
                raise InputError(
                    f"With pointer={key}, the action mask needs an entry for each of the {self.slots} "
                    f"entities, and then one for each other action. It has shape {fields[ALLOWED].shape}."
                )
            self.widths[self.pointed] += 1
            self.query_width += self._others
        self.query_width = self.query_width or 1

    def __call__(self, obs: Nest) -> _Inputs:
        fields = nests.named_leaves(obs, "obs")
        entities = {path: fields[path] for path in self.sets}
        exists = {
            path: _flags(fields[mask]) if mask else paddle.ones_like(fields[path][:, :, 0])
            for path, mask in self.sets.items()
        }
        known = [as_vectors(space, fields[path]) for path, space in self._query.items()]
        if self.pointed:
            candidates = exists[self.pointed]
            if self._has_mask:
                allowed = _flags(fields[ALLOWED])
                if self._others:
                    known.append(allowed[:, -self._others :])
                    allowed = allowed[:, : -self._others]
                entities[self.pointed] = side_by_side([entities[self.pointed], allowed.unsqueeze(2)])
                candidates = candidates * allowed
            known.append((1 + candidates.sum(1, keepdim=True)).log())
        query = side_by_side(known) if known else paddle.ones_like(next(iter(exists.values()))[:, :1])
        return _Inputs(query, entities, exists)


def _flags(mask: Tensor) -> Tensor:
    return (mask.astype("float32") != 0).astype("float32")


class AttentionEncoder(nn.Layer):
    """Attends to sets of entities, with all other fields of the observation as the query.

    Each 2-D Box [entities, features] is a set. A field of its name plus `_mask` says which entities exist.
    `sets` maps the path of each set to the path of its mask, or to None.
    """

    has_only_images, may_be_zero = False, True

    def __init__(self, space: Any, settings: NetworkSettings) -> None:
        super().__init__()
        self._read = read = _Reader(space, settings)
        self.sets = read.sets
        width, activation = settings.hidden_sizes[0], settings.activation
        self.entities = nn.LayerList([MLP(inputs, [width], activation) for inputs in read.widths.values()])
        self.own = MLP(read.query_width, [width], activation)
        self.attention = Attention(width, width)
        self.mlp = MLP(width + self.attention.width, settings.hidden_sizes[1:] or [width], activation)
        self.width = self.mlp.width

    def forward(self, obs: Nest, return_weights: bool = False) -> Any:
        """Return the features, and if asked the weights [N, heads, entities], with the sets side by side."""
        known, entities, exists = self._read(obs)
        query, sets = self.own(known), list(map(each_item, self.entities, entities.values()))
        attended, weights = self.attention(
            query.unsqueeze(1), paddle.concat(sets, 1), side_by_side(list(exists.values())).unsqueeze(1)
        )
        features = self.mlp(side_by_side([query, attended.squeeze(1)]))
        return (features, weights.squeeze(2)) if return_weights else features


class Pointer(nn.Layer):
    """Scores each entity of one set by the same network, as in a pointer network (Vinyals et al., 2015).

    A score depends on the entity, the query and an encoder's `inputs` features, and not on the entity's
    place. The action's further values, and `more` after them, are scored from the features alone. The result
    is [N, values, outputs].
    """

    def __init__(
        self, space: Any, action_space: Any, inputs: int, settings: Any, outputs: int = 1, more: int = 0
    ) -> None:
        super().__init__()
        self._read = read = _Reader(space, settings)
        assert read.pointed
        self.pointed = read.pointed
        if not isinstance(action_space, Discrete) or action_space.n < read.slots:
            raise InputError(
                f"pointer={settings.pointer} needs one Discrete action with a value for each of the "
                f"{read.slots} entities, and then any others. This environment has {action_space}."
            )
        first, *rest = settings.hidden_sizes
        self._activation = getattr(F, settings.activation)
        self._shape = [int(action_space.n) - read.slots + more, outputs]
        self.entity = linear(read.widths[self.pointed], first, 1.0)
        self.context = linear(inputs + read.query_width, first, 1.0)
        rest = rest or [first]
        self.score = MLP(first, rest, settings.activation, linear(rest[-1], outputs, POLICY_GAIN))
        self.others = linear(inputs, self._shape[0] * outputs, POLICY_GAIN) if self._shape[0] else None

    def forward(self, features: Tensor, obs: Nest) -> Tensor:
        query, entities, exists = self._read(obs)
        context = self.context(side_by_side([features, query])).unsqueeze(1)
        joined = self._activation(each_item(self.entity, entities[self.pointed]) + context)
        # The agent forbids an absent entity. Its padding must not reach a mean over the scores either.
        scores = each_item(self.score, joined) * exists[self.pointed].unsqueeze(2)
        if self.others is None:
            return scores
        return paddle.concat([scores, self.others(features).reshape([-1, *self._shape])], 1)
