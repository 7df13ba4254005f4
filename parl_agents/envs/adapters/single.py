"""Gymnasium environments with one agent, stepped one after another."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs import calls, costs, vector
from parl_agents.envs.adapters import Adapter, SerialVector
from parl_agents.envs.observations import Selected, Selection
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import SOLO, AgentReader, EnvStep, Observed, Row, StepBuilder, VectorEnv
from parl_agents.errors import InputError
from parl_agents.preprocessors.frames import changes_images, preprocessed_space, preprocessor
from parl_agents.settings.groups import EnvSettings

LIFE_LOST = "parl_agents_life_lost"
"""The key in `info` by which a wrapper ends an episode for learning alone."""
_MOST_STEPS = 20_000
"""The actions of a longer episode are not logged: it may never end."""


class GymnasiumAdapter(Adapter):
    """The adapter for an environment that has one agent, and whose single form is a `gymnasium.Env`."""

    def make(self, **kwargs: Any) -> Any:
        return self._with_frames(super().make(**kwargs))

    def vector_of(self, make: Callable[[], Any], seeds: Sequence[int], step_limit: int | None) -> VectorEnv:
        def make_limited() -> Any:
            return gymnasium.wrappers.TimeLimit(make(), step_limit) if step_limit else make()

        return GymnasiumVector(self.spec, make_limited, seeds)

    def _adapt(self, env: Any) -> Any:
        [space] = self._select([getattr(env, "observation_space", None)])
        return Selected(env, space) if isinstance(space, Selection) else env

    def _spaces_of(self, env: Any) -> list[Any]:
        return [spaces.layout(env.observation_space), env.action_space]

    def _describe(self, made: Any, probe: Any) -> None:
        spec, simulator = self.spec, calls.innermost(made)
        spec.set_spaces(getattr(probe, "observation_space", None), getattr(probe, "action_space", None))
        self._first_spaces = self._spaces_of(probe)
        unselected = probe.env if isinstance(probe, Selected) else probe
        obs, info = calls.reset(unselected.reset, 0)
        spec.set_spaces(probe.observation_space, probe.action_space)  # The reset may have replaced them.
        self._check_first_observation(made, probe, obs)
        vector.Metrics(spec.settings.log_info).check(info)
        spec.asks_masks = self._can_ask_masks(probe)
        if spec.asks_masks or vector.mask_in(info) is not None:
            spec.masked_agents = [SOLO]
        if spec.is_unmasked(SOLO, spec.source_space, spec.action_space):
            inner_space = getattr(simulator, "observation_space", None)
            vector.check_no_mask_unread(inner_space, unselected.observation_space)
        spec.kinds = spec.general_kinds(type(simulator).__module__) + self._own_kinds(probe.unwrapped)
        self._describe_frames(probe)

    def _check_first_observation(self, made: Any, probe: Any, obs: Nest) -> None:
        self._select.check_declared(made.observation_space, obs, "obs")
        if isinstance(probe, Selected):
            probe.observation(obs)

    def _can_ask_masks(self, probe: Any) -> bool:
        if not (probe.has_wrapper_attr(vector.MASK_METHOD) and spaces.options(probe.action_space)):
            return False
        try:
            vector.check_mask_method(lambda: vector.Masks(probe.action_space).copy(vector.ask_mask(probe)))
        except InputError:
            if self.spec.trained == "here":
                return False
            raise
        return True

    def _own_kinds(self, unwrapped: Any) -> list[str]:
        return [unwrapped.spec.name] if unwrapped.spec else []

    def _describe_frames(self, probe: Any) -> None:
        """Apply the frame settings to the spec's observation space and time limit."""
        spec = self.spec
        spec.refuse_atari_settings()
        spec.observation_space = preprocessed_space(spec.source_space, spec.settings)
        if spec.time_limit:
            spec.time_limit = math.ceil(spec.time_limit / (spec.settings.frame_skip or 1))

    def _with_frames(self, env: Any) -> Any:
        return FrameWrapper(env, self.spec.settings) if self._changes_frames else env


class GymnasiumVector(SerialVector, VectorEnv):
    """Steps a `gymnasium.Env` for each seed, and logs the actions by which a resumed run replays them."""

    def __init__(self, spec: EnvironmentSpec, make: Callable[[], Any], seeds: Sequence[int]) -> None:
        super().__init__(spec, make, seeds)
        first = self._envs[0]
        self._reader = AgentReader(first.observation_space, first.action_space)
        self._asks_masks, self._has_goals = spec.asks_masks, spaces.has_goals(first.observation_space)
        self._logs, self.cost_keys = list(map(_ActionLog, self._envs)), list(spec.settings.cost_limits)

    def reset(self) -> Observed:
        self._rows = [self._read(i, *self._logs[i].reset(seed)) for i, seed in enumerate(self._seeds)]
        self._reader.has_masks = self._asks_masks or self._reader.info_masks.given
        return self._reader.observed(self._rows)

    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        step, metrics = StepBuilder(self._reader, len(self._envs), self._has_goals), {}
        step.cost = cost = np.zeros((len(self._envs), len(self.cost_keys))) if self.cost_keys else None
        each = nests.unstack(actions)
        for i in self._indices(active):
            obs, step.reward[i], terminated, truncated, info = self._logs[i].step(each[i])
            if cost is not None:
                cost[i] = costs.of_step(info, self.cost_keys)
            if self._has_goals:
                step.infos[i] = dict(info)
            if terminated or LIFE_LOST in info:
                step.terminate(i, obs)
            elif truncated:
                step.truncate(i, self._read(i, obs, info, is_final=True))
            if terminated or truncated:
                metrics[i] = self._metrics(info)
                obs, info = self._logs[i].reset()
            self._rows[i] = self._read(i, obs, info)
        return step.build(self._reader.observed(self._rows), metrics)

    def snapshot(self) -> Any:
        return [log.snapshot() for log in self._logs]

    def replay(self, snapshot: Any) -> dict[str, Observed] | None:
        if snapshot is None or len(snapshot) != len(self._envs) or any(map(_may_be_a_device, self._envs)):
            return None
        for i, log in enumerate(self._logs):
            if (reached := log.replay(snapshot[i])) is None:
                return None
            self._rows[i] = self._read(i, *reached)
        return {SOLO: self._reader.observed(self._rows)}

    def _read(self, i: int, obs: Nest, info: dict[str, Any], is_final: bool = False) -> Row:
        return self._reader.read(obs, info, is_final, self._envs[i] if self._asks_masks else None)


def _may_be_a_device(env: gymnasium.Env[Any, Any]) -> bool:
    """Tell whether old actions must not be sent again: `env` was made earlier, or cannot repeat itself."""
    return calls.was_seen(env) or getattr(env.unwrapped.spec, "nondeterministic", False)


class _ActionLog:
    """Resets and steps an environment, and keeps the random state and the actions of its open episode."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._env = env

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        generator = getattr(self._env.unwrapped.np_random, "bit_generator", None)
        self._opening = {"seed": seed, "random": generator and generator.state}
        self._actions: list[Nest] = []
        obs, info = calls.reset(self._env.reset, seed)
        self._opening["checksum"] = zlib.crc32(b"".join(np.asarray(x).tobytes() for x in nests.leaves(obs)))
        return obs, info

    def step(self, action: Nest) -> Any:
        if len(self._actions) <= _MOST_STEPS:
            self._actions.append(action)
        return calls.step(self._env.step, action)

    def snapshot(self) -> Callable[[], Any]:
        """Return a function that gives the log as it is now. It costs nothing until it is called."""
        opening, actions, count = self._opening, self._actions, len(self._actions)
        if count > _MOST_STEPS or opening["random"] is None:
            return lambda: None
        return lambda: opening | {"actions": nests.leaves(nests.stack(actions[:count])) if count else []}

    def replay(self, snapshot: Any) -> tuple[Any, dict[str, Any]] | None:
        """Return the last observation and info, or None if the episode opens otherwise or ends sooner."""
        if snapshot is None:
            return None
        if snapshot["seed"] is None:
            self._env.unwrapped.np_random.bit_generator.state = snapshot["random"]
        obs, info = self.reset(snapshot["seed"])
        if snapshot.get("checksum") not in (None, self._opening["checksum"]):
            return None
        for parts in zip(*snapshot["actions"], strict=True):
            action = nests.refill(spaces.as_nest(self._env.action_space), parts)
            obs, _, terminated, truncated, info = self.step(action)
            if terminated or truncated:
                return None
        return obs, info


class FrameWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Repeats each action, adds up its rewards and costs, and preprocesses images if the settings ask.

    With `pool`, an image is the maximum of the last two frames.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], settings: EnvSettings, pool: bool = False) -> None:
        super().__init__(env)
        self._skip, self._pool, self._cost_keys = settings.frame_skip or 1, pool, list(settings.cost_limits)
        self._frames = preprocessor(settings) if changes_images(settings) else None
        self.observation_space = preprocessed_space(env.observation_space, settings)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._frames.reset(obs) if self._frames else obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total, spent = 0.0, dict[str, float]()
        obs: Any = None
        for _ in range(self._skip):
            previous = obs if self._pool else None
            obs, reward, terminated, truncated, info = calls.step(self.env.step, action)
            total += reward
            if self._cost_keys:
                for key, cost in costs.reported(info, self._cost_keys).items():
                    spent[key] = spent.get(key, 0.0) + cost
                info = {**info, **spent}
            if terminated or truncated:
                break
        return self._frames.step(obs, previous) if self._frames else obs, total, terminated, truncated, info
