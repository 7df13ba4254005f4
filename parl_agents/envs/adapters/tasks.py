"""Several tasks as one environment. Each parallel environment plays one of them for the whole run."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs import lookup
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import SOLO, EnvStep, MultiAgentVectorEnv, Observed, VectorEnv
from parl_agents.errors import InputError

FULL_ACTIONS = "full_action_space"
"""The argument with which an Atari game has all 18 actions, so that each means the same in every game."""


def are_games(env: Any) -> bool:
    """Tell whether `env`, or each of its tasks, is an id that has the argument `FULL_ACTIONS`."""
    return all(FULL_ACTIONS in getattr(maker, "kwargs", ()) for maker in lookup.makers(env))


def open_each(tasks: lookup.Tasks, open_one: Callable[[Any], Any]) -> dict[str, Any]:
    """Open each task, and return them by their names. Tasks with the same name get a number behind it."""
    found, opened = lookup.makers(tasks), []
    for i, task in enumerate(tasks):
        if found[i] in found[:i]:
            raise InputError(
                f"Tasks {found.index(found[i]) + 1} and {i + 1} are the same environment. List each once. "
                "For variants of one, pass a callable for each, such as a functools.partial."
            )
        try:
            opened.append(open_one(task))
        except InputError as error:
            raise InputError(f"Task {i + 1}: {error}") from error
    names = [one.name for one in opened]
    return {
        name if names.count(name) == 1 else f"{name}#{i + 1}": one
        for i, (name, one) in enumerate(zip(names, opened, strict=True))
    }


def describe(spec: EnvironmentSpec) -> None:
    """Check that one policy can play all of `spec.tasks`, and fill in the rest of the spec from them."""
    (first_name, first), each = next(iter(spec.tasks.items())), spec.tasks.values()
    for name, task in spec.tasks.items():
        if task.agents:
            raise InputError(f"The task {name} has several agents, and each of several tasks must have one.")
        if task.is_vector and task.most_copies:
            raise InputError(
                f"The task {name} is a vector environment of a fixed size, so it cannot take its share of "
                "num_envs. Pass a callable with a parameter num_envs."
            )
        both = f"One policy cannot play both {first_name} and {name}, which differ in"
        if differences := _space_differences(first, task):
            cure = "Give them the same spaces: pad the observations, and mask the actions that some lack."
            if "atari" in first.kinds and "atari" in task.kinds:
                cure = f"Make all games with {FULL_ACTIONS}=True, and with the same frames."
            raise InputError(f"{both} {'; and in '.join(differences)}. {cure}")
        if first.masked_agents != task.masked_agents:
            raise InputError(f"{both} that only one gives action masks. Let the other give a mask of ones.")
        for (key, ours), (_, theirs) in zip(first.settings, task.settings, strict=True):
            # An environment fills in some numbers. Its arguments and wrappers are the same for all.
            if not isinstance(ours, (dict, list)) and ours != theirs:
                raise InputError(
                    f"{both} {key}: {ours} and {theirs}. Set that setting explicitly, so that it applies to "
                    "all tasks."
                )
    spec.settings, spec.masked_agents = first.settings, first.masked_agents
    spec.observation_space, spec.source_space = first.observation_space, first.source_space
    spec.action_space = first.action_space
    spec.kinds = [kind for kind in first.kinds if all(kind in task.kinds for task in each)]
    spec.is_vector = any(task.is_vector for task in each)
    if any(task.is_instance for task in each):  # It cannot be multiplied, so no other task may be.
        spec.is_instance, spec.most_copies, spec.own_copies = True, len(each), len(each)


def _space_differences(one: EnvironmentSpec, other: EnvironmentSpec) -> list[str]:
    found = []
    for kind in ("observation", "action"):
        both = getattr(one, f"{kind}_space"), getattr(other, f"{kind}_space")
        ours, theirs = (nests.named_leaves(spaces.as_nest(space), f"the {kind} space") for space in both)
        found += [
            f"{path}, which is {ours.get(path, 'missing')} and {theirs.get(path, 'missing')}"
            for path in ours | theirs
            if not _are_alike(ours.get(path), theirs.get(path), any_bounds=kind == "observation")
        ]
    return found


def _are_alike(one: Any, other: Any, any_bounds: bool) -> bool:
    if any_bounds and isinstance(one, Box) and isinstance(other, Box) and not spaces.image_shape(one):
        return one.shape == other.shape and one.dtype == other.dtype
    return bool(one == other)


class TaskVector(VectorEnv):
    """Puts the vectors of several tasks side by side, so that each task is stepped in its own fastest way.

    Args:
        tasks: The `Environment` of each task.
        first_env: How many of the run's parallel environments come before these. The run deals them to its
            tasks in turn, so the shares are equal however the actors divide them.
        seeds, threads, step_limit: As in `Environment.make_vector`.
    """

    def __init__(
        self,
        tasks: Mapping[str, Any],
        first_env: int,
        seeds: Sequence[int],
        threads: int,
        step_limit: int | None,
    ) -> None:
        self.task_names = list(tasks)
        self.task = np.sort((first_env + np.arange(len(seeds))) % len(tasks))
        self._parts: list[tuple[slice, MultiAgentVectorEnv]] = []
        with contextlib.ExitStack() as opened:  # After a failure, none stays open.
            for number, task in enumerate(tasks.values()):
                if own := seeds[(rows := slice(*self.task.searchsorted([number, number + 1]).tolist()))]:
                    self._parts.append((rows, task.make_vector(own, threads, step_limit)))
                    opened.callback(self._parts[-1][1].close)
            self._opened = opened.pop_all()

    def reset(self) -> Observed:
        return self._joined(part.reset_all()[SOLO] for _, part in self._parts)

    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        steps, info = [], dict[int, dict[str, float]]()
        for rows, part in self._parts:
            step = part.step_all({SOLO: nests.index(actions, rows)}, nests.index(active, rows))[SOLO]
            info |= {rows.start + i: metrics for i, metrics in (step.info or {}).items()}
            steps.append(step)
        results = nests.concatenate([(one.reward, one.terminated, one.truncated, one.over) for one in steps])
        finals = [(one.final_obs, one.final_mask) for one in steps if one.final_obs is not None]
        final = nests.concatenate(finals) if finals else (None, None)
        return EnvStep(self._joined(one.observed for one in steps), *results, *final)._replace(info=info)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return list(itertools.chain(*(part.call(name, *args, **kwargs) for _, part in self._parts)))

    def snapshot(self) -> Any:
        return [part.snapshot() for _, part in self._parts]

    def replay(self, snapshot: Any) -> dict[str, Observed] | None:
        if snapshot is None:
            return None
        reached = []
        for (_, part), own in zip(self._parts, snapshot, strict=True):
            if (observed := part.replay(own)) is None:
                return None
            reached.append(observed[SOLO])
        return {SOLO: self._joined(reached)}

    def close(self) -> None:
        self._opened.close()

    def _joined(self, parts: Iterable[Observed]) -> Observed:
        seen, present = [], np.ones(len(self.task), bool)
        for (rows, _), part in zip(self._parts, parts, strict=True):
            seen.append((part.obs, part.action_mask))
            if part.present is not None:
                present[rows] = part.present
        obs, mask = nests.concatenate(seen)
        return Observed(obs, mask, None if present.all() else present)
