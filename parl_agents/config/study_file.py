"""The file of a study, and the cells that it describes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from parl_agents.config import config_file, recipes
from parl_agents.config.trust import ENV_ARGUMENTS
from parl_agents.envs.spec import NO_ENV
from parl_agents.errors import InputError, unknown
from parl_agents.settings.groups import CLUSTER_SETTINGS
from parl_agents.settings.tools import GroupSettings

_KEYS = ("algorithms", "envs", "seeds", "settings", "variants")
_DEPTHS = {"settings": 0, "algorithms": 1, "envs": 1, "variants": 1}
_NO_SETTINGS = {"algorithm", "env", "seed", "out", "quiet", "callback", "trust", *_KEYS}
_MOST_SEEDS = 10_000

_Named = dict[str, dict[str, Any]]
"""Names, each with settings of its own."""


class Cell(NamedTuple):
    """One algorithm in one variant on one environment. It has a run for each seed."""

    algorithm: str
    variant: str
    """It is empty if no variant applies."""
    env: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class StudyFile:
    """The content of a study's file. Only its form has been checked, and not the values of its settings."""

    algorithms: _Named
    envs: _Named
    seeds: list[int]
    settings: dict[str, Any]
    variants: _Named

    @staticmethod
    def read(path: str, assignments: Sequence[str] = ()) -> StudyFile:
        """Read a YAML or JSON file. Each `KEY=VALUE` of `assignments` comes over its `settings`."""
        given = config_file.read(path, nested=_DEPTHS)
        try:
            for key in given:
                if key not in _KEYS:
                    raise InputError(f"{unknown('key', key, _KEYS)} A run's setting goes under `settings`.")
            shared = config_file.with_assignments(_settings(given.get("settings"), "settings"), assignments)
            envs = given.get("envs") or ([NO_ENV] if shared.get("dataset") else None)
            if isinstance(envs, str) and "," in envs:
                raise InputError(
                    f"envs: {envs} is ambiguous. Write [{envs}] for runs on each, "
                    f"or [[{envs}]] for one agent on all."
                )
            algorithms = _named(_split(given.get("algorithms")), "algorithms")
            variants = given.get("variants")
            return StudyFile(
                _distinct([(recipes.of(name).name, own) for name, own in algorithms], "algorithms"),
                _distinct(_named(envs, "envs"), "envs"),
                _seeds(given.get("seeds", 1)),
                _settings(shared, "settings"),
                _distinct(_named(variants, "variants"), "variants") if variants else {},
            )
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def cells(self) -> Iterator[Cell]:
        """Yield the cells. A variant wins over an environment, that over an algorithm, and that over all."""
        for algorithm, own in self.algorithms.items():
            lacking = self.lacking(algorithm)
            shared = _without(self.settings, lacking)
            for variant, changes in self.variants_of(algorithm).items():
                for env, of_env in self.envs.items():
                    yield Cell(
                        algorithm, variant, env, _merged(shared, own, _without(of_env, lacking), changes)
                    )

    def lacking(self, algorithm: str) -> list[str]:
        """Return the shared settings that another algorithm of the study has, and this one does not."""
        known = {key for name in self.algorithms for key in recipes.of(name).setting_names}
        known -= set(recipes.of(algorithm).setting_names)
        sections = self.settings, *self.envs.values(), *self.variants.values()
        return sorted(known & {key for section in sections for key in section})

    def variants_of(self, algorithm: str) -> _Named:
        """Return the variants, without those that differ from another only in what `algorithm` lacks."""
        lacking = self.lacking(algorithm)
        fitted = {name: _without(changes, lacking) for name, changes in self.variants.items()}
        kept = {name: changes for name, changes in fitted.items() if changes == self.variants[name]}
        for name, changes in fitted.items():
            if changes not in kept.values():
                kept[name if changes else ""] = changes
        return {name: kept[name] for name in ("", *fitted) if name in kept} or {"": {}}


def _named(given: Any, key: str) -> list[tuple[str, dict[str, Any]]]:
    """Read one name, a list of names, or a mapping from names to settings, which a list may also hold."""
    if not given:
        raise InputError(f"{key} is missing or empty. A study needs algorithms and envs.")
    pairs: list[tuple[Any, Any]] = []
    for item in given if isinstance(given, list) else [given]:
        if key == "variants" and not isinstance(item, dict):
            raise InputError("variants: expected a name for each, and its settings below that name.")
        if key == "envs" and isinstance(item, list) and all(isinstance(one, str) for one in item):
            item = ",".join(item)
        pairs += item.items() if isinstance(item, dict) else [(item, None)]
    for name, own in pairs:
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f"{key}: expected a name, not {name!r}.")
        if cluster := [one for one in _settings(own, f"{key}: {name}") if one in CLUSTER_SETTINGS]:
            raise InputError(
                f"{key}: {name}: {cluster[0]} applies to the whole study. Put it under `settings`."
            )
    return [(name.strip(), own or {}) for name, own in pairs]


def _distinct(pairs: list[tuple[str, dict[str, Any]]], key: str) -> _Named:
    named: _Named = {}
    for name, own in pairs:
        if name in named:
            raise InputError(f"{key}: {name} appears twice. To run it with other settings, use variants.")
        named[name] = own
    return named


def _settings(given: Any, place: str) -> dict[str, Any]:
    if given is not None and not isinstance(given, dict):
        raise InputError(f"{place}: expected lines of `setting: value`.")
    if misplaced := sorted(_NO_SETTINGS.intersection(given or ())):
        raise InputError(
            f"{place}: {misplaced[0]} is not allowed here. Give algorithms, envs and seeds at the top level "
            "of the file."
        )
    return given or {}


def _seeds(given: Any) -> list[int]:
    if isinstance(given, str) and given.strip().isdecimal():
        given = int(given)
    if type(given) is int:
        if not 0 < given <= _MOST_SEEDS:
            raise InputError(
                f"seeds must be the number of seeds, from 1 to {_MOST_SEEDS:,}, or a list such as [{given}]."
            )
        return list(range(given))
    if not given:
        raise InputError("seeds is empty. Give the number of seeds, or a list such as [0, 1, 2].")
    return GroupSettings.parse({"seeds": _split(given)}).seeds


def _split(given: Any) -> Any:
    return given.split(",") if isinstance(given, str) else given


def _without(settings: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def _merged(*sections: Mapping[str, Any]) -> dict[str, Any]:
    """Merge settings, later ones over earlier ones, and an environment's arguments entry by entry."""
    merged: dict[str, Any] = {}
    for key, value in (pair for section in sections for pair in section.items()):
        is_joined = key in ENV_ARGUMENTS and isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if is_joined else value
    return merged
