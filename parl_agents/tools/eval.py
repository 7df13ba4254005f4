"""`parl-agents eval`: an evaluation, as text or JSON."""

from __future__ import annotations

import contextlib
import json
import math
import statistics
from collections.abc import Sequence
from typing import Any

from parl_agents import _text
from parl_agents.config import config_file
from parl_agents.errors import InputError
from parl_agents.settings.tools import EvaluationSettings
from parl_agents.training.evaluation import Evaluation, Match
from parl_agents.training.trained import matched


def eval(dir: str, episodes: Any, seed: Any, stochastic: bool, json: bool, **given: Any) -> None:
    s = EvaluationSettings.parse({"episodes": episodes, "seed": seed})
    with match_of(dir, **given) as match:
        result = match.play(s.episodes, s.seed, greedy=not stochastic)
    print(_as_json(result) if json else "\n".join(_lines(result)))


def match_of(
    dir: str, best: bool, opponent: str | None, set: Sequence[str], trust: bool = False
) -> contextlib.AbstractContextManager[Match]:
    """From the flags that `eval` and `video` share."""
    settings = config_file.with_assignments({}, set)
    if flags := sorted(settings.keys() & {"best", "opponent", "episodes", "seed", "stochastic", "trust"}):
        raise InputError(f"{flags[0]} is no setting. Use --{flags[0]}.")
    return matched(dir, best=best, opponent=opponent, trust=trust, **settings)


def _as_json(result: Evaluation) -> str:
    names = ["mean_return", "std_return", "returns", "lengths"]
    names += ["agent_returns"] * bool(result.agent_returns)
    names += ["success_rate"] * (result.success_rate is not None) + ["outcomes", "win_rate"] * bool(
        result.outcomes
    )
    info = {key: [None if math.isnan(one) else one for one in values] for key, values in result.info.items()}
    return json.dumps({name: getattr(result, name) for name in names} | ({"info": info} if info else {}))


def _lines(result: Evaluation) -> list[str]:
    mean, spread = map(_text.score, (result.mean_return, result.std_return))
    lines = [f"return {mean} +- {spread} over {len(result.returns)} episodes"]
    if result.outcomes:
        lines.append("  {} won, {} drawn, {} lost".format(*map(result.outcomes.count, (1, 0, -1))))
    for agent, returns in result.agent_returns.items():
        if returns or not result.outcomes:
            lines.append(
                f"  {agent}: {_text.score(statistics.fmean(returns))}"
                if returns
                else f"  {agent}: took no part"
            )
    if result.success_rate is not None:
        lines.append(f"  success rate: {result.success_rate:.1%}")
    return lines + [f"  info/{key}: {mean:.6g}" for key, mean in result.mean_info.items()]
