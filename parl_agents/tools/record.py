"""Writes a Minari dataset from a run, a function or random play."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents._references import resolve
from parl_agents._runtime import seed_everything, streams_preserved
from parl_agents.config import config_file, policy_mapping
from parl_agents.data.columns import is_inside
from parl_agents.envs import calls, lookup, vector
from parl_agents.envs import observations as batching
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.errors import InputError
from parl_agents.preprocessors import actions as action_forms
from parl_agents.settings.base import Count, Natural, Settings
from parl_agents.storage.dataset_files import RecordedEpisode, Recording, imported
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
    trust: bool = False,
    **settings: Any,
) -> Path:
    """Play `steps` steps, and write them into the folder `out`, which it gives as an absolute path.

    `policy` is a run's folder or agent, a function from an observation to an action or its `module:name`,
    or `random`. A run acts greedily unless `stochastic`, and in its own environment unless there is an
    `env`. `trust` and other keywords are as in `evaluate`. The last episode is cut off at `steps`.
    """
    s, folder = _RecordSettings.parse({"steps": steps, "seed": seed}), Path(out).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{out} is there already. Remove it, or choose another out.")
    imported("minari")
    seeds = env_seeds(s.seed, Stream.TRAINING, 1)
    env = lookup.lent(env, seeds)
    with streams_preserved(), _player(policy, env, stochastic, trust, s.seed, settings) as (environment, act):
        if environment.agents:
            raise InputError("A dataset holds the steps of one agent, and this environment has several.")
        seed_everything(s.seed)
        with (
            contextlib.closing(environment.make()) as copy,
            contextlib.closing(Recording(folder, copy)) as data,
        ):
            for episode in _episodes(copy, environment, act, s.steps, seeds[0]):
                data.add(episode)
    return folder


def command(policy: str, env: str | None, set: list[str], **given: Any) -> None:
    best: Any = {"best": True} if given.pop("best") else {}
    folder = record(policy, env, **config_file.with_assignments({}, set) | given | best)
    print(f"Wrote {folder}. To learn from it, pass --dataset {shlex.quote(str(folder))}")


@contextlib.contextmanager
def _player(
    policy: Any, env: Any, stochastic: bool, trust: bool, seed: int, settings: dict[str, Any]
) -> Iterator[tuple[Environment, _Policy]]:
    if isinstance(policy, str) and ":" in policy and not Path(policy).expanduser().exists():
        policy = resolve(policy)
    if not (callable(policy) or (isinstance(policy, str) and policy == "random")):
        with matched(policy, env=env, trust=trust, **settings) as match:
            yield match.environment, _of_agent(match.agent, match.is_greedy(stochastic))
        return
    if env is None:
        raise InputError("To record a function or random play, give the environment too.")
    if stochastic and callable(policy):
        raise InputError("stochastic is for a run's policy. A function has to add its own noise.")
    environment, random = Environment(env, **settings), np.random.default_rng(seed)
    (space := environment.action_space).seed(seed)

    def random_action(obs: Nest, action_mask: np.ndarray) -> Nest:
        return nests.index(action_forms.at_random(space, action_mask[None], random), 0)

    script = policy_mapping.with_mask(policy if callable(policy) else random_action)

    def act(obs: Nest, mask: Any, first: bool) -> Nest:
        return _checked(
            script(obs, action_forms.allowed(space, nests.map_leaves(np.asarray, obs), mask, 0)), space
        )

    yield environment, act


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
    """In the space's shapes and dtypes, and clipped if it is a little outside its bounds."""

    def cast(part: Any, given: Any) -> np.ndarray:
        given = np.reshape(given, part.shape)
        if not (is_inside(part)(given) & np.isfinite(given)).all():
            raise ValueError
        given = given.clip(part.low, part.high) if isinstance(part, Box) else given
        if not np.allclose(own := np.array(given, part.dtype), given):
            raise ValueError
        return own[()]

    try:
        return nests.map_leaves(cast, spaces.as_nest(space), action)
    except (KeyError, IndexError, TypeError, ValueError):
        raise InputError(f"The function chose {action!r}, which is not in {space}.") from None


def _episodes(
    env: Any, environment: Environment, act: _Policy, steps: int, first_seed: int | None
) -> Iterator[RecordedEpisode]:
    """Everything is copied as it comes, since a policy or an environment may reuse its arrays."""
    observations = batching.Observations(env.observation_space, "obs")
    reader = vector.EnvMasks(env.action_space, environment.asks_masks)
    while steps:
        obs, info = calls.reset(env.reset, first_seed)
        seen, actions, rewards = [observations.copy(obs)], list[Nest](), list[float]()
        allowed, terminated, truncated = [reader.read(env, info)], False, False
        while not (terminated or truncated):
            action = act(obs, allowed[-1], not actions)
            actions.append(nests.map_leaves(np.array, action))
            obs, reward, terminated, truncated, info = calls.step(env.step, action)
            seen.append(observations.copy(obs))
            allowed.append(None if terminated else reader.read(env, info, is_final=truncated))
            rewards.append(reward)
            truncated = truncated or len(rewards) == steps
        batching.check_rewards(paid := np.array(rewards, float))
        mask = reader.from_info.batch(allowed, bool(environment.masked_agents))
        yield RecordedEpisode(
            observations.batch(seen), nests.stack(actions), paid, mask, terminated, first_seed
        )
        steps, first_seed = steps - len(rewards), None
