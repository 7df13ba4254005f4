"""A policy's greedy step as one Paddle layer: from raw observations to the environment's actions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import paddle
from gymnasium.spaces import Box
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents import models
from parl_agents._nests import Nest
from parl_agents.agents.acting import ActingAgent
from parl_agents.backend.tensors import Parameter
from parl_agents.core.bases import Hooks
from parl_agents.core.weights import ATTRIBUTES
from parl_agents.data.rollout import ActionOutput
from parl_agents.envs.observations import OWN

_BUILT_IN = [getattr(models, name) for name in models.__all__]


class PolicyGraph(nn.Layer):
    """A policy's greedy step. It takes and returns flat lists, in the order of `example` and `expected`.

    Args:
        takes_mask: Whether the environment gives an action mask apart from the observation.
        is_view: Whether the observation is a team member's view, whose own fields then get the plain names.
    """

    def __init__(self, agent: ActingAgent, takes_mask: bool, is_view: bool) -> None:
        super().__init__()
        self.model, self._agent = agent.alg.model, agent
        for name, part in vars(agent.alg).items():  # The algorithm's own, which acting may use.
            if isinstance(part, (nn.Layer, Parameter)) and any(
                key.startswith(ATTRIBUTES + name) for key in agent.alg.get_weights()
            ):
                setattr(self, f"algorithm_{name}", part)
        self._takes_mask = takes_mask and spaces.options(agent.action_space) > 0
        nest = spaces.as_nest(agent.observation_space)
        is_built_in = type(self.model) in _BUILT_IN  # A subclass may act on the critic's keys.
        hidden = Hooks(self.model).critic_only if is_built_in else ()
        self._nest = {key: nest[key] for key in nest if key not in hidden} if hidden else nest
        self._parts = nests.named_leaves(self._nest, "obs")
        own = f"obs/{OWN}"
        self._names = {path: path.replace(own, "obs", 1) if is_view else path for path in self._parts}
        self._state = self._without_critic(agent.state_form)
        self.input_names = list(self.example(1))
        normalizers = agent.preprocessing.observations.normalizers
        # Earlier releases kept statistics for each place in a set, which fix its size.
        self._sets = [
            path for path in agent.sets.masks if path not in normalizers or normalizers[path].shift.ndim < 2
        ]
        growing = agent.sets.growing
        self.growing = {self._names[path] for path in self._parts if growing.get(path) in self._sets}
        """The names of the inputs whose second axis grows with the number of entities."""
        self.growing |= {spaces.MASK_KEY} if agent.sets.pointed else set()

    def example(self, batch: int, entities: int | None = None) -> dict[str, np.ndarray]:
        """Return random inputs by name, with so many `entities` in each set or else as many as in training.

        The recurrent state is one that the agent has reached.
        """
        inputs: dict[str, np.ndarray] = {}
        observed, acted = self._agent.sets.spaces_with(
            dict.fromkeys(self._sets, entities) if entities else {}
        )
        parts = nests.named_leaves(spaces.as_nest(observed), "obs")
        for path in self._parts:
            (part := parts[path]).seed(batch)
            dtype = np.uint8 if isinstance(part, Box) and part.dtype == np.uint8 else spaces.input_dtype(part)
            moments = self._agent.preprocessing.observations.moments.get(path)
            samples = np.array([part.sample() for _ in range(batch)])
            if moments and dtype == np.float32:  # Of the size that training saw, which bounds may not tell.
                mean, variance = (np.resize(one, part.shape) for one in (moments.mean, moments.variance))
                samples = mean + np.sqrt(variance) * np.random.default_rng(0).normal(size=samples.shape)
            inputs[self._names[path]] = samples.astype(dtype)
        if self._takes_mask:
            inputs[spaces.MASK_KEY] = np.random.default_rng(0).random((batch, spaces.options(acted))) < 0.7
        if nests.leaves(self._state):
            state = self._act(inputs, None).state
            inputs |= {"first": np.arange(batch) % 3 == 2} | nests.named_leaves(
                self._without_critic(state), "state"
            )
        return inputs

    def expected(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return by name the outputs that the agent itself gives for `inputs`."""
        batch = len(next(iter(inputs.values())))
        whole = nests.named_leaves(self._agent.initial_state(batch), "state")
        state = nests.refill(self._agent.state_form, (inputs.get(name, leaf) for name, leaf in whole.items()))
        step = self._act(inputs, state)
        return nests.named_leaves(step.action, "action") | nests.named_leaves(
            self._without_critic(step.state), "next_state"
        )

    def _act(self, inputs: dict[str, np.ndarray], state: Any) -> ActionOutput:
        """Act greedily. A random mask may allow nothing, which `act` would refuse."""
        obs, mask = self._observation(inputs), inputs.get(spaces.MASK_KEY)
        given = self._agent.policy_input(obs, state, inputs.get("first"), mask)
        return self._agent.step_function(greedy=True, value=False)(given)

    @paddle.jit.not_to_static  # Traced as it runs.
    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        """Normalise the observation, act greedily, and return the actions and the next recurrent state."""
        agent, inputs = self._agent, dict(zip(self.input_names, tensors, strict=True))
        raw = self._observation(inputs)
        obs = nests.refill(
            self._nest, (self._preprocess(path, inputs[self._names[path]]) for path in self._parts)
        )
        rows = nests.leaves(obs)[0].astype("float32")
        zeros = paddle.zeros_like(rows.flatten(1)[:, 0] if rows.ndim > 1 else rows)
        mask = self._mask(raw, inputs.get(spaces.MASK_KEY), zeros)
        state = nests.refill(self._state, (inputs[name] for name in nests.named_leaves(self._state, "state")))
        if agent.filter_inputs:
            noise = zeros.unsqueeze(1).tile([1, self.model.noise_size or 1])
            obs, state = agent.filter_inputs.joined(obs, state["last_action"], noise), state["memory"]
        obs, first, mask = nests.map_leaves(
            lambda leaf: leaf.unsqueeze(0), (obs, inputs.get("first", zeros > 1), mask)
        )
        action, state, _ = agent.alg.act(obs, first, state, mask, greedy=True)
        action = nests.map_leaves(lambda leaf: leaf.squeeze(0), action)
        state = agent.filter_inputs.state(state, action) if agent.filter_inputs else state
        for_env = nests.map_leaves(_to_env, spaces.as_nest(agent.action_space), action)
        return [*nests.leaves(for_env), *map(paddle.assign, nests.leaves(state))]

    def _mask(self, raw: Nest, mask: Tensor | None, zeros: Tensor) -> Tensor | None:
        """Return what `mask`, the observation's own mask and the presence of entities all allow."""
        sets, masks = self._agent.sets, []
        if self._agent.mask_in_obs:
            masks.append(nests.leaves(raw[spaces.MASK_KEY]))
        if sets.pointed and (present := sets.masks[sets.pointed]):
            masks.append(
                [nests.named_leaves(raw, "obs")[present], *[zeros.unsqueeze(1) + 1] * sets.other_actions]
            )
        for parts in masks:
            own = paddle.concat([part.astype("float32").flatten(1) for part in parts], 1) != 0
            mask = own if mask is None else paddle.logical_and(own, mask)
        return mask

    def _observation(self, inputs: dict[str, Any]) -> Nest:
        return nests.refill(self._nest, (inputs[name] for name in self._names.values()))

    def _without_critic(self, state: Nest) -> Nest:
        if type(self.model) is not models.DefaultModel or not isinstance(state, dict):
            return state
        return {key: part for key, part in state.items() if key != "critic"}

    def _preprocess(self, path: str, x: Tensor) -> Tensor:
        x = x if spaces.choices(self._parts[path]) else x.astype("float32")
        if (normalizer := self._agent.preprocessing.observations.normalizers.get(path)) is None:
            return x
        x = (x - _constant(normalizer.shift)) * _constant(normalizer.scale)
        return x if normalizer.limit is None else x.clip(-normalizer.limit, normalizer.limit)


@contextlib.contextmanager
def convertible_operations() -> Iterator[None]:
    """Within the block, replace the operations that paddle2onnx cannot read by ones that it can."""

    def addmm(input: Tensor, x: Tensor, y: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
        return beta * input + alpha * paddle.matmul(x, y)

    def softplus(x: Tensor, beta: float = 1.0, *_: Any, **__: Any) -> Tensor:
        return (nn.functional.relu(beta * x) + (1 + (-(beta * x).abs()).exp()).log()) / beta

    def leaky_relu(x: Tensor, negative_slope: float = 0.01, *_: Any, **__: Any) -> Tensor:
        return nn.functional.relu(x) - negative_slope * nn.functional.relu(-x)

    with (
        mock.patch.object(paddle, "addmm", addmm),
        mock.patch.multiple(nn.functional, softplus=softplus, leaky_relu=leaky_relu),
    ):
        yield


def _to_env(space: Any, x: Tensor) -> Tensor:
    """Do as `actions.to_env`, but in float32 or int64 whatever the space's own dtype."""
    x = x.reshape([-1, *space.shape])
    if spaces.choices(space):
        return x + paddle.assign(np.array(space.start, np.int64, ndmin=1))
    if not isinstance(space, Box):
        return x.astype("int64")
    x = x if space.dtype.kind == "f" else x.round()
    x = paddle.minimum(paddle.maximum(x, _constant(space.low)), _constant(space.high))
    return x if space.dtype.kind == "f" else x.astype("int64")


def _constant(array: np.ndarray) -> Tensor:
    largest = float(np.finfo(np.float32).max) / 2  # JSON, in which Paddle saves a graph, has no infinity.
    return paddle.assign(np.array(array, np.float64, ndmin=1).clip(-largest, largest).astype(np.float32))
