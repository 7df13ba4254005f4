"""Writes a Minari dataset from a run, a function or random play."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents._references import resolve
from parl_agents._runtime import seed_everything, streams_preserved
from parl_agents.config import config_file
from parl_agents.envs import batching, masks, results
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.errors import InputError
from parl_agents.preprocessors import actions as action_forms
from parl_agents.settings.base import Count, Natural, Settings
from parl_agents.storage.dataset_files import imported
from parl_agents.training.trained import matched

_Policy = Callable[[Nest, Any, bool], Nest]
"""From an observation, its flat action mask or None, and whether it opens an episode, to an action."""


class _RecordSettings(Settings):
    steps: Count
    seed: Natural


def record(
    policy: Any,
    env: Any = None,
    *,
    steps: int | str,
    out: str | os.PathLike[str],
    seed: int = 0,
    stochastic: bool = False,
    **settings: Any,
) -> Path:
    """Play `steps` steps, and write them into the folder `out`, which it gives as an absolute path.

    `policy` is a run's folder or agent, a function from an observation to an action or its `module:name`,
    or `random`. A run acts greedily unless `stochastic`, and in its own environment unless there is an
    `env`. Other keywords are as in `evaluate`. The last episode may end early, as at a time limit.
    """
    s, folder = _RecordSettings.parse({"steps": steps, "seed": seed}), Path(out).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{out} is there already. Remove it, or choose another out.")
    imported("minari")
    with streams_preserved(), _player(policy, env, stochastic, s.seed, settings) as (environment, act):
        if environment.agents:
            raise InputError("A dataset holds the steps of one agent, and this environment has several.")
        seed_everything(s.seed)
        with contextlib.closing(environment.make()) as copy:
            storage = None
            for episode in _episodes(copy, environment, act, s.steps, s.seed):
                storage = storage or _new_storage(folder, copy)
                storage.update_episodes([episode])
    return folder


def command(policy: str, env: str | None, set: list[str], **given: Any) -> None:
    best: Any = {"best": True} if given.pop("best") else {}
    folder = record(policy, env, **config_file.with_assignments({}, set) | given | best)
    print(f"Wrote {folder}. To learn from it, pass --dataset {shlex.quote(str(folder))}")


@contextlib.contextmanager
def _player(
    policy: Any, env: Any, stochastic: bool, seed: int, settings: dict[str, Any]
) -> Iterator[tuple[Environment, _Policy]]:
    if isinstance(policy, str) and ":" in policy and not Path(policy).expanduser().exists():
        policy = resolve(policy)
    if not (callable(policy) or (isinstance(policy, str) and policy == "random")):
        with matched(policy, env=env, **settings) as match:
            yield match.environment, _of_agent(match.agent, match.is_greedy(stochastic))
        return
    if env is None:
        raise InputError("To record a function or random play, give the environment too.")
    if stochastic and callable(policy):
        raise InputError("stochastic is for a run's policy. A function has to add its own noise.")
    environment, random = Environment(env, **settings), np.random.default_rng(seed)
    (space := environment.action_space).seed(seed)

    def at_random(obs: Nest, mask: Any, first: bool) -> Nest:
        allowed = action_forms.allowed(space, nests.map_leaves(np.asarray, obs), mask, 0)
        return nests.index(action_forms.at_random(space, allowed[None], random), 0)

    yield environment, (lambda obs, *_: _checked(policy(obs), space)) if callable(policy) else at_random


def _of_agent(agent: Any, greedy: bool) -> _Policy:
    state = None

    def act(obs: Nest, mask: Any, first: bool) -> Nest:
        nonlocal state
        batch, masks = nests.map_leaves(lambda leaf: np.asarray(leaf)[None], (obs, mask))
        step = agent.act(batch, None if first else state, greedy=greedy, action_mask=masks, value=False)
        state = step.state
        return nests.index(step.action, 0)

    return act


def _checked(action: Any, space: Any) -> Nest:
    """In the space's shapes and dtypes."""

    def cast(part: Any, given: Any) -> np.ndarray:
        own = np.asarray(given, part.dtype).reshape(part.shape)
        if not (part.contains(own) and np.allclose(own, np.reshape(given, part.shape))):
            raise ValueError
        return own[()]

    try:
        return nests.map_leaves(cast, spaces.as_nest(space), action)
    except (KeyError, IndexError, TypeError, ValueError):
        raise InputError(f"The function chose {action!r}, which is not in {space}.") from None


def _episodes(env: Any, environment: Environment, act: _Policy, steps: int, seed: int) -> Iterator[Any]:
    observations = batching.Observations(env.observation_space, "obs", environment.warn)
    first_seed: int | None = env_seeds(seed, Stream.TRAINING, 1)[0]
    while steps:
        obs, info = results.reset(env.reset, first_seed)
        seen, actions, rewards = [observations.copy(obs)], list[Nest](), list[float]()
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(act(obs, _mask(env, environment, info), not actions))
            obs, reward, terminated, truncated, info = results.step(env.step, actions[-1])
            seen.append(observations.copy(obs))
            rewards.append(reward)
            truncated = truncated or len(rewards) == steps
        is_last = np.arange(len(rewards)) == len(rewards) - 1
        yield imported("minari.data_collector").EpisodeBuffer(
            seed=first_seed,
            observations=observations.batch(seen),
            actions=nests.stack(actions),
            rewards=np.array(rewards, float),
            terminations=is_last & bool(terminated),
            truncations=is_last & (not terminated),
            infos={},
        )
        steps, first_seed = steps - len(rewards), None


def _mask(env: Any, environment: Environment, info: Any) -> np.ndarray | None:
    if not environment.masked_agents:
        return None
    mask = info.get(spaces.MASK_KEY)
    if mask is None and env.has_wrapper_attr(masks.METHOD):
        mask = masks.ask(env)
    return action_forms.flat_mask(env.action_space, mask)


def _new_storage(folder: Path, env: Any) -> Any:
    """Without Minari's JPEG compression, so that frames stay as the policy saw them."""
    name = re.sub(r"[^\w-]", "_", folder.name)
    is_whole = env.spec is not None and not env.spec.additional_wrappers  # So that Minari can make it again.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        storage = imported("minari.dataset.minari_storage").MinariStorage.new(
            folder / "data",
            env.observation_space,
            env.action_space,
            env.spec if is_whole else None,
            jpeg_encoding=False,
        )
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}.") from error
    identity = name if re.search(r"-v\d+$", name) else f"{name}-v0"
    storage.update_metadata({"dataset_id": identity, "minari_version": imported("minari").__version__})
    return storage
