"""`parl-agents eval`: an evaluation, as text or JSON."""

from __future__ import annotations

import contextlib
import json
import math
import statistics
from collections.abc import Sequence
from typing import Any

from parl_agents.config import config_file
from parl_agents.errors import InputError
from parl_agents.settings.tools import EvaluationSettings
from parl_agents.tools import atari_scores
from parl_agents.training.evaluation import Evaluation, Evaluator, format_return
from parl_agents.training.trained import open_evaluator


def eval(policy: str, env: str | None, episodes: Any, seed: Any, json: bool, **flags: Any) -> None:
    """Evaluate a run, a function or random play, and print the result. The arguments are the flags."""
    s = EvaluationSettings.parse({"episodes": episodes, "seed": seed})
    with evaluator_from_flags(policy, env=env, seed=s.seed, **flags) as evaluator:
        result = evaluator.evaluate(s.episodes, s.seed, greedy=not flags["stochastic"])
        name = "" if result.tasks else evaluator.environment.name
    print(_as_json(result) if json else _as_text(result, name))


def evaluator_from_flags(policy: str, **flags: Any) -> contextlib.AbstractContextManager[Evaluator]:
    """Open the evaluator that the flags of `eval` or `video` describe."""
    return open_evaluator(policy, **keywords(**flags))


def keywords(set: Sequence[str], env: str | None = None, **flags: Any) -> dict[str, Any]:
    """Return the flags of a command that plays, with those of `--set`, as keywords of `evaluate`."""
    settings = config_file.with_assignments({}, set)
    if odd := sorted(settings.keys() & {"best", "opponent", "episodes", "seed", "stochastic", "trust"}):
        raise InputError(f"{odd[0]} is not a setting. Use --{odd[0]}.")
    return settings | flags | ({} if env is None else {"env": env})


def _as_json(result: Evaluation) -> str:
    return json.dumps(json_fields(result))


def json_fields(result: Evaluation) -> dict[str, Any]:
    """Return what `--json` prints of an evaluation."""
    fields = {name: getattr(result, name) for name in ("mean_return", "std_return", "returns", "lengths")}
    for name in ("agent_returns", "success_rate", "outcomes", "win_rate", "costs"):
        if (value := getattr(result, name)) not in (None, [], {}):
            fields[name] = value
    for key, values in result.info.items():
        fields.setdefault("info", {})[key] = [None if math.isnan(one) else one for one in values]
    if result.tasks:
        fields["tasks"] = {name: json_fields(one) for name, one in result.tasks.items()}
    return fields


def _as_text(result: Evaluation, env: str) -> str:
    mean, spread = format_return(result.mean_return), format_return(result.std_return)
    lines = [f"return {mean} +- {spread} over {len(result.returns)} episodes"]
    if scores := atari_scores.random_and_human(env):
        random, human = scores
        lines.append(f"human-normalised score: {(result.mean_return - random) / (human - random):.3f}")
    if result.outcomes:
        lines.append("{} won, {} drawn, {} lost".format(*map(result.outcomes.count, (1, 0, -1))))
    for agent, returns in result.agent_returns.items():
        if returns:
            lines.append(f"{agent}: {format_return(statistics.fmean(returns))}")
        elif not result.outcomes:
            lines.append(f"{agent}: took no part")
    if result.success_rate is not None:
        lines.append(f"success rate: {result.success_rate:.1%}")
    lines += [f"cost/{key}: {statistics.fmean(sums):.6g}" for key, sums in result.costs.items()]
    lines += [f"info/{key}: {value:.6g}" for key, value in result.mean_info.items()]
    lines += [f"{name}: {_as_text(one, name)}".replace("\n", "\n  ") for name, one in result.tasks.items()]
    return "\n  ".join(lines)
