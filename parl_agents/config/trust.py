"""Decides whether the code, files and hosts that a stored run names may be used.

Training signs what the user named, in the run's seal. What a run names without such a signature is
refused at the moment it is needed, unless the user names it again or trusts the run. A run's copies of
scripts are signed along with the names that lead to them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parl_agents import _scripts
from parl_agents._files import write_atomic
from parl_agents._references import NOT_IMPORTABLE, REFERENCE, resolve, script_in
from parl_agents.config import seals
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.groups import CLUSTER_SETTINGS, EnvSettings, RunSettings, TeamSettings
from parl_agents.settings.models import ModelSettings

ENV_ARGUMENTS = ("env_kwargs", "eval_env_kwargs")
_SCRIPTS = "scripts"
_PLACES = (*CLUSTER_SETTINGS, "dataset", "init_from", "track")
_REGISTERING_PACKAGES = ("ale_py", "gymnasium_robotics", "lbforaging", "minigrid", "mpe2")
"""The packages of environments that the manual names. Importing one only registers its ids."""


@dataclass(frozen=True)
class Trust:
    """How far the settings of one config are trusted. Those of a new run are the user's own."""

    is_given: bool = False
    """The user passed `trust=True`, which also holds for the runs that this one opens."""
    folder: Path = Path()
    """Where the config and its seal are."""
    doubts: Mapping[str, str] = field(default_factory=dict)
    """For each setting that is not trusted, what it names."""

    @staticmethod
    def of(flat: Mapping[str, Any], folder: Path, is_given: bool) -> Trust:
        """Check the settings `flat`, which were read in `folder`, against its seal."""
        if not isinstance(is_given, bool):
            raise InputError(f"trust must be True or False, not {is_given!r}.")
        signed, doubts = seals.read(folder), {}
        for key, value in named(flat).items():
            copies = _read_scripts(value, folder)
            if is_given or seals.sign(_statement(key, value, copies)) in signed:
                _scripts.sources.update(copies)
            else:
                doubts[key] = _shown(key, value)
        return Trust(is_given, folder, doubts)

    def without(self, *keys: str) -> Trust:
        """Return the trust after the user has given these settings anew.

        `env_kwargs` stands for each `env_kwargs.KEY`.
        """
        left = {key: one for key, one in self.doubts.items() if not {key, key.partition(".")[0]} & {*keys}}
        return dataclasses.replace(self, doubts=left)

    def check(self, *keys: str) -> None:
        """Refuse if one of these settings is not trusted. The error lists all that `trust` would allow."""
        if self.without(*keys).doubts == self.doubts:
            return
        listed = "".join(f"\n  {key}: {shown}" for key, shown in self.doubts.items())
        raise InputError(
            f"The run in {self.folder} refers to code, files or hosts, and nothing shows that you chose "
            f"them on this machine:{listed}\nNone of these was used. If you trust whoever made the run, "
            "pass --trust, or trust=True in Python. Or give them again yourself, as with env= or --set env=."
            + " A cluster without a key also needs --no-key."
            * ("cluster" in self.doubts)
        )

    def check_all(self) -> None:
        """Refuse if any setting is not trusted."""
        self.check(*self.doubts)

    def seal(self, flat: Mapping[str, Any], folder: Path) -> None:
        """Record in `folder` that the user chose what `flat` names, apart from what is still in doubt.

        The folder also gets a copy of each script that is named.
        """
        statements = []
        for key, value in named(flat).items():
            if key not in self.doubts:
                copies = {one: _scripts.sources[one] for one in _scripts_in(value) if one in _scripts.sources}
                _write_scripts(copies, folder)
                statements.append(_statement(key, value, copies))
        seals.add(folder, statements)


def named(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that can run code, read a file or contact a host. `flat` need not be valid."""
    found = {key: flat[key] for key in _PLACES if flat.get(key) not in (None, [], NOT_IMPORTABLE)}
    if _is_reference(name := flat.get("algorithm")) and not _is_class_of("parl_agents.algorithms", name):
        found["algorithm"] = name
    if _is_reference(name := flat.get("model")) and not _is_class_of("parl_agents.models", name):
        found["model"] = name
    if any(_is_reference(one) and not _is_known_id(one) for one in _items(flat.get("env"))):
        found["env"] = flat["env"]
    for group in ENV_ARGUMENTS:
        for key, value in _entries(flat.get(group)):
            if texts(value) if "env" in found else not is_plain(value):
                found[f"{group}.{key}"] = value
    if (wrappers := flat.get("wrappers")) and not _are_stock_wrappers(wrappers):
        found["wrappers"] = wrappers
    roles = {f"fixed_agents.{agent}": role for agent, role in _entries(flat.get("fixed_agents"))}
    roles["eval_opponent"] = flat.get("eval_opponent")
    # Another run, as `{run: DIR}`, is checked by its own seal when it is opened.
    found |= {key: role for key, role in roles.items() if _is_reference(role) and not isinstance(role, dict)}
    # What is left are the algorithm's settings, such as a schedule or an optimiser.
    groups = RunSettings, EnvSettings, TeamSettings, ModelSettings
    seen = {"algorithm", "env", "model", *_PLACES, *(key for one in groups for key in one.model_fields)}
    return found | {key: value for key, value in flat.items() if key not in seen and _is_reference(value)}


def references(flat: Mapping[str, Any], left_out: Collection[str] = ()) -> list[str]:
    """Return each `module:name` in the settings `flat`, except in those that are `left_out`."""
    values = [value for key, value in named(flat).items() if key not in left_out]
    return list(filter(REFERENCE.fullmatch, _items(values)))


def names_code(env: Any) -> bool:
    """Return whether the passed `env` is code of the user's choice, which may get the run's arguments."""
    return env is not None and (not isinstance(env, str) or ":" in env)


def is_plain(value: Any) -> bool:
    """Return whether all text in `value` is simple words: no path, address, dotted name or expression."""
    return all(re.fullmatch(r"[\w -]*", text) for text in texts(value))


def texts(value: Any) -> list[str]:
    """Return all text in `value`, at any depth and with the keys of mappings."""
    if isinstance(value, str):
        return [value]
    parts = (
        value.items() if isinstance(value, dict) else value if isinstance(value, (list, tuple, set)) else ()
    )
    return [text for part in parts for text in texts(part)]


def _entries(mapping: Any) -> Iterator[tuple[Any, Any]]:
    yield from mapping.items() if isinstance(mapping, dict) else ()


def _items(value: Any) -> list[str]:
    """Return all text in `value`, cut at its commas, which separate the tasks of an `env`."""
    return [one.strip() for text in texts(value) for one in text.split(",")]


def _is_reference(value: Any) -> bool:
    return any(":" in text for text in texts(value))


def _is_known_id(env: str) -> bool:
    """Return whether `env` is `package:Id`, where the id cannot be the name of something in the package."""
    package, _, name = env.rpartition(":")
    return package in _REGISTERING_PACKAGES and not name.partition(".")[0].isidentifier()


def _is_class_of(package: str, reference: Any) -> bool:
    """Return whether `reference` names a class that is defined in `package`, not merely imported."""
    if not re.fullmatch(rf"{re.escape(package)}(\.[a-z]\w*)*:\w+", str(reference)):
        return False
    try:
        found = resolve(reference)
    except InputError:
        return False
    return isinstance(found, type) and found.__module__.startswith(f"{package}.")


def _are_stock_wrappers(wrappers: Any) -> bool:
    """Return whether all are Gymnasium's own, and get no text, such as a folder to write in."""
    if not isinstance(wrappers, list):
        return False
    pairs = [pair for one in wrappers for pair in (one.items() if isinstance(one, dict) else [(one, None)])]
    return all(
        _is_class_of("gymnasium.wrappers", name) and not any(texts(one) for _, one in _entries(arguments))
        for name, arguments in pairs
    )


def _scripts_in(value: Any) -> list[str]:
    return [name for name in map(script_in, _items(value)) if name]


def _read_scripts(value: Any, folder: Path) -> dict[str, str]:
    """Return the source of each script that `value` names, and of which `folder` has a copy."""
    copies = {}
    for name in _scripts_in(value):
        if (path := folder / _SCRIPTS / f"{name}.py").is_file():
            with contextlib.suppress(OSError, ValueError):
                copies[name] = path.read_text("utf-8-sig")
    return copies


def _write_scripts(copies: Mapping[str, str], folder: Path) -> None:
    """Like the config, a script may hold a secret, so only its owner can read it."""
    for name, source in copies.items():
        path = folder / _SCRIPTS / f"{name}.py"
        try:
            path.parent.mkdir(exist_ok=True)
            write_atomic(path, source, private=True)
        except OSError as error:
            raise TrainingError(f"Cannot write {path}: {error.strerror}.") from error


def _statement(key: str, value: Any, copies: Mapping[str, str]) -> str:
    """Return the text that is signed. Numbers are left out, so the user may edit those."""
    return json.dumps([key, sorted(texts(value)), *sorted(map(_scripts.digest, copies.values()))])


def _shown(key: str, value: Any) -> str:
    """Describe a value for the refusal.

    The arguments of an environment or a wrapper may be secret, so they are left out.
    """
    if key.partition(".")[0] in ENV_ARGUMENTS:
        return "text for the environment, which you can read in the config"
    if key == "wrappers" and isinstance(value, list):
        value = [list(one) if isinstance(one, dict) else one for one in value]
    return ", ".join(map(repr, texts(value)))
