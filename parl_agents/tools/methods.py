"""Decides which runs are those of one method, across seeds and tasks, and names each method."""

from __future__ import annotations

import collections
import pprint
from collections.abc import Sequence
from typing import Any, NamedTuple

from parl_agents.settings.base import PRIVATE


class Member(NamedTuple):
    """What decides the method of one run on one task."""

    name: str
    """The algorithm, or the method that a study has named."""
    task: str
    settings: dict[str, Any]


def name_methods(members: Sequence[Member]) -> list[str]:
    """Return each member's name, followed by the settings that tell it from others of that name.

    A recipe gives each task settings of its own, so only those count that differ within a task.
    """
    values = [{key: pprint.pformat(value) for key, value in one.settings.items()} for one in members]
    labels = [[one.name] for one in members]
    for name in dict.fromkeys(one.name for one in members):
        own = [index for index, one in enumerate(members) if one.name == name]
        for key in dict.fromkeys(key for index in own for key in values[index]):
            telling = _telling([(members[index].task, values[index].get(key, "None")) for index in own])
            for index in own:
                if (value := values[index].get(key, "None")) in telling:
                    shown = members[index].settings.get(key)
                    labels[index].append(
                        f"{key}={f'#{telling.index(value) + 1}' if key in PRIVATE else shown}"
                    )
    return [" ".join(words) for words in labels]


def _telling(tasks_and_values: Sequence[tuple[str, str]]) -> list[str]:
    """Return the values of one setting that belong in a method's name.

    If each task has one value that the others lack, that is its default, and those runs are one method.
    """
    by_task = collections.defaultdict[str, set[str]](set)
    for task, value in tasks_and_values:
        by_task[task].add(value)
    if not (varied := [found for found in by_task.values() if len(found) > 1]):
        return []
    common = set.intersection(*varied)
    telling = common.union(*(found for found in varied if len(found - common) > 1))
    return list(dict.fromkeys(value for _, value in tasks_and_values if value in telling))
