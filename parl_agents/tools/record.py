"""Writes a Minari dataset from a run, a function or random play."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents._runtime import seed_everything, streams_preserved
from parl_agents.config import config_file
from parl_agents.envs import calls
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.lookup import lent
from parl_agents.envs.observations import Observations, check_rewards
from parl_agents.envs.vector import EnvMasks
from parl_agents.errors import InputError
from parl_agents.settings.tools import RecordSettings
from parl_agents.storage.dataset_files import RecordedEpisode, Recording
from parl_agents.storage.tables import imported
from parl_agents.training.evaluation import play
from parl_agents.training.trained import open_evaluator


def record(
    policy: Any,
    env: Any = None,
    *,
    steps: int | str,
    out: str | os.PathLike[str],
    seed: int = 0,
    stochastic: bool = False,
    trust: bool = False,
    **settings: Any,
) -> Path:
    """Play with a policy, and write its steps as a Minari dataset.

    Args:
        policy: A run or its folder, an agent, `"random"`, or a function from one observation to one action,
            or its `module:name`.
        env: The environment, by default the run's.
        steps: The number of steps, such as `20_000` or `"20k"`. The last episode is truncated there.
        out: The dataset's folder, which must be new or empty.
        seed: The seed of the environment and of the policy.
        stochastic: Let a run sample its actions. By default it is greedy.
        trust: As in `load`.
        **settings: Other keywords of `evaluate`.

    Returns:
        The absolute path of `out`, which `train` and `estimate` take as `dataset`.

    Example:
        ```py
        data = pa.record("random", "Pendulum-v1", steps=20_000, out="swings")
        run = pa.train("iql", "Pendulum-v1", dataset=data)
        ```
    """
    s, folder = RecordSettings.parse({"steps": steps, "seed": seed}), Path(out).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{out} is there already. Remove it, or choose another out.")
    imported("minari")
    seeds = env_seeds(s.seed, Stream.TRAINING, 1)
    player = open_evaluator(
        policy, lent(env, seeds), trust=trust, seed=s.seed, stochastic=stochastic, **settings
    )
    with streams_preserved(), player as evaluator:
        agent, environment, greedy = evaluator.agent, evaluator.environment, evaluator.is_greedy(stochastic)
        if environment.agents:
            raise InputError(
                "A dataset holds the steps of one agent, and this environment has several. "
                "Record one in which only one agent acts."
            )
        seed_everything(s.seed)
        with (
            contextlib.closing(environment.make()) as made,
            contextlib.closing(Recording(folder, made)) as dataset,
        ):
            recorder = _Recorder(made, environment, dataset)
            playing = play(agent, environment, seeds, make=lambda: recorder, greedy=greedy)
            for _ in range(1 + s.steps):  # The first item is that of the reset.
                next(playing)
            recorder.write_episode(terminated=False)
    return folder


def command(policy: str, env: str | None, set: list[str], **flags: Any) -> None:
    """Run `parl-agents record`. The arguments are its flags."""
    best: Any = {"best": True} if flags.pop("best") else {}
    folder = record(policy, env, **config_file.with_assignments({}, set) | flags | best)
    print(f"Wrote {folder}. To learn from it, pass --dataset {shlex.quote(str(folder))}")


class _Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds each episode of `env` to a dataset as soon as it ends.

    It sits below the vector, whose steps lack the last observation of an episode that terminates. Everything
    is copied as it comes, since a policy or an environment may reuse its arrays.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], environment: Environment, dataset: Recording) -> None:
        super().__init__(env)
        self._dataset, self._has_masks = dataset, bool(environment.masked_agents)
        self._obs_reader = Observations(env.observation_space, "obs")
        self._mask_reader = EnvMasks(env.action_space, environment.asks_masks)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = calls.reset(self.env.reset, seed)
        self._seed, self._actions, self._rewards = seed, list[Nest](), list[float]()
        self._observations = [self._obs_reader.copy(obs)]
        self._masks = [self._mask_reader.read(self.env, info)]
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._actions.append(nests.map_leaves(np.array, action))
        obs, reward, terminated, truncated, info = calls.step(self.env.step, action)
        self._rewards.append(reward)
        self._observations.append(self._obs_reader.copy(obs))
        self._masks.append(None if terminated else self._mask_reader.read(self.env, info, truncated))
        if terminated or truncated:
            self.write_episode(terminated)
        return obs, reward, terminated, truncated, info

    def write_episode(self, terminated: bool) -> None:
        """Add the open episode to the dataset, if it has any step."""
        if not self._rewards:
            return
        check_rewards(rewards := np.array(self._rewards, float))
        observations, actions = self._obs_reader.batch(self._observations), nests.stack(self._actions)
        masks = self._mask_reader.from_info.batch(self._masks, self._has_masks)
        self._dataset.add(RecordedEpisode(observations, actions, rewards, masks, terminated, self._seed))

    def close(self) -> None:
        """Leave the environment to be closed by whoever made it."""
