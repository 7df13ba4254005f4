"""Plays several policies on the same episodes, and measures the differences between them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents._references import NOT_IMPORTABLE, resolve
from parl_agents._runtime import seed_everything, streams_preserved
from parl_agents.config.policy_mapping import RANDOM, SELF
from parl_agents.envs.environment import Stream, env_seeds
from parl_agents.envs.lookup import lent
from parl_agents.errors import InputError, unknown
from parl_agents.settings.tools import EvaluationSettings
from parl_agents.tools import aggregates, checked_path, require
from parl_agents.tools.aggregates import Estimate
from parl_agents.tools.eval import json_fields, keywords
from parl_agents.tools.figures import printable
from parl_agents.tools.report_figures import draw_policies
from parl_agents.tools.tables import Table
from parl_agents.training.evaluation import Evaluation, Evaluator, StandIn
from parl_agents.training.pairing import Trace
from parl_agents.training.trained import LOAD_KEYWORDS, is_rule, open_evaluator, resolve_policy

_REPLAYED = 5
"""So many episodes are played again, to see whether the environment obeys its seed."""
_ENDINGS = (".png", ".svg", ".pdf")
_CHANGING_RETURNS = (
    gymnasium.RewardWrapper,
    gymnasium.vector.VectorRewardWrapper,
    gymnasium.wrappers.NormalizeReward,
    gymnasium.wrappers.TimeLimit,
)


@dataclasses.dataclass(frozen=True, repr=False)
class PolicyComparison:
    """The result of `compare`. It prints as a table, and `result[name]` is one policy's `Evaluation`."""

    evaluations: dict[str, Evaluation]
    """The evaluation of each policy, by its name."""
    is_paired: bool
    """Whether episode i was the same for all. Otherwise the intervals are those of independent samples."""

    def __getitem__(self, name: str) -> Evaluation:
        if name not in self.evaluations:
            raise unknown("policy", name, self.evaluations)
        return self.evaluations[name]

    @property
    def metrics(self) -> list[str]:
        """The names of what is compared: `return`, any rates, `cost/KEY` and `info/KEY`."""
        return list(dict.fromkeys(name for one in self.evaluations.values() for name in one.by_episode()))

    def mean(self, name: str, metric: str = "return") -> Estimate:
        """Return a policy's mean over the episodes as `value`, with a 95% interval from `low` to `high`."""
        return _mean(self._values(name, metric))

    def difference(self, name: str, other: str, metric: str = "return") -> Estimate:
        """Return the mean of `name` minus that of `other`, with its 95% interval, in the form of `mean`."""
        ours, theirs = self._values(name, metric), self._values(other, metric)
        return _mean(ours - theirs) if self.is_paired else _mean(ours, theirs)

    def to_dict(self) -> dict[str, Any]:
        """Return what `parl-agents compare --json` prints. What is unknown is None."""

        def plain(found: Estimate) -> dict[str, float | None]:
            return {key: None if math.isnan(one) else one for key, one in found._asdict().items()}

        policies = {
            name: json_fields(one) | {"means": {key: plain(self.mean(name, key)) for key in self.metrics}}
            for name, one in self.evaluations.items()
        }
        differences = [
            {"policy": name, "other": other, "metric": metric} | plain(found)
            for metric in self.metrics
            for (name, other), found in self._differences(metric).items()
        ]
        return {"is_paired": self.is_paired, "policies": policies, "differences": differences}

    def plot(self, out: str | os.PathLike[str]) -> None:
        """Draw the means and the differences with their intervals, in a `.png`, `.svg` or `.pdf` file."""
        means = {key: {name: self.mean(name, key) for name in self.evaluations} for key in self.metrics}
        differences = {key: self._differences(key) for key in self.metrics}
        draw_policies(checked_path(out, *_ENDINGS), self._caption(), means, differences)

    def __repr__(self) -> str:
        metrics = self.metrics
        rows = [[name, *(_cell(self.mean(name, key)) for key in metrics)] for name in self.evaluations]
        for pair in itertools.combinations(self.evaluations, 2):
            rows.append([" - ".join(pair), *(_cell(self.difference(*pair, key), "+") for key in metrics)])
        return f"{self._caption()}\n{Table('', [['', *metrics], *rows]).text()}"

    def _caption(self) -> str:
        count = len(next(iter(self.evaluations.values())).returns)
        kind = "paired" if self.is_paired else "unpaired"
        return f"Means over {count} {kind} episode{'s' * (count > 1)}, with 95% confidence intervals"

    def _differences(self, metric: str) -> dict[tuple[str, str], Estimate]:
        return {pair: self.difference(*pair, metric) for pair in itertools.combinations(self.evaluations, 2)}

    def _values(self, name: str, metric: str) -> np.ndarray:
        if metric not in (known := self.metrics):
            raise unknown("metric", metric, known)
        return np.array(self[name].by_episode().get(metric, [math.nan] * len(self[name].returns)), float)


def _mean(*samples: np.ndarray) -> Estimate:
    """Return the mean, or the difference of two means, over the episodes that have the metric."""
    known = [one[~np.isnan(one)] for one in samples]
    return aggregates.mean(*known) if all(map(len, known)) else Estimate(math.nan, math.nan, math.nan)


def _cell(found: Estimate, sign: str = "") -> str:
    """Format an estimate with the decimals that show two digits of its interval, or else four of itself."""
    if math.isnan(found.value):
        return "none"
    half = found.high - found.value
    scale = half if half > 1e-9 * abs(found.value) else abs(found.value) / 100 or 1
    decimals = max(0, 1 - math.floor(math.log10(scale)))
    return f"{found.value:{sign}.{decimals}f}" + f" ± {half:.{decimals}f}" * (not math.isnan(half))


def compare(
    policies: Mapping[str, Any],
    env: Any = None,
    episodes: int = 50,
    *,
    seed: int = 0,
    stochastic: bool = False,
    **settings: Any,
) -> PolicyComparison:
    """Play each policy on the same seeded episodes, and return their means and the paired differences.

    Args:
        policies: Two or more policies by name. Each is anything that `evaluate` takes.
        env: The environment, by default that of the runs. Each run keeps its own wrappers and frame settings.
        episodes: The number of episodes that each policy plays.
        seed: The seed from which each episode's own is derived.
        stochastic: Let the runs and agents sample their actions. By default they are greedy.
        **settings: Other keywords of `evaluate`. Those that only a run can obey, such as `best`, apply to
            each run.

    Returns:
        The evaluations, and their means and differences with 95% confidence intervals.

    Example:
        ```py
        result = pa.compare({"ours": "runs/cartpole", "random": "random"}, episodes=50)
        print(result.difference("ours", "random"))
        ```
    """
    s = EvaluationSettings.parse({"episodes": episodes, "seed": seed})
    if not (isinstance(policies, Mapping) and len({*map(str, policies)}) == len(policies) > 1):
        raise InputError(
            "compare needs two or more policies, each with its own name, as in {'ours': DIR, 'rule': f}."
        )
    if settings.get("opponent") == SELF:
        raise InputError("With opponent=self, each policy would have another opponent. Name one for all.")
    seeds = env_seeds(s.seed, Stream.EVALUATION, s.episodes)
    again, results = seeds[:_REPLAYED], dict[str, Evaluation]()
    with contextlib.ExitStack() as stack:
        env = lent(env, seeds * len(policies) + again)
        evaluators = _opened(stack, policies, env, s.seed, stochastic, settings)
        stack.enter_context(streams_preserved())  # Paddle has loaded by now.
        for name, evaluator in evaluators.items():
            is_last, trace = len(results) == len(evaluators) - 1, Trace(len(again))
            seed_everything(s.seed, Stream.EVALUATION)  # The first episode opens with the environment.
            with evaluator.environment.kept_open(1, seeds + again) as kept:
                alone = dataclasses.replace(evaluator, environment=kept, most_envs=1, watch=trace.add)
                results[name] = alone.evaluate(s.episodes, s.seed, greedy=not stochastic)
                # A game's course depends on the opponent's own draws.
                is_paired = is_last and not kept.is_turn_based and trace.repeats(kept, again)
    if not (is_paired or kept.is_turn_based):
        warnings.warn(
            "The environment does not repeat an episode from the same seed and actions, so the policies "
            "met different episodes, and the intervals are the wider ones of unpaired samples. To pair "
            "them, call super().reset(seed=seed), draw only from self.np_random, and reset all state.",
            stacklevel=2,
        )
    return PolicyComparison(results, is_paired)


def command(policies: Sequence[str], out: str | None, json: bool, **flags: Any) -> None:
    """Run `parl-agents compare`. The arguments are its flags."""
    named: dict[str, str] = {}
    for text in policies:
        name, _, policy = (text, "", "") if os.path.exists(text) else text.partition("=")
        if name in named:
            raise InputError(f"Two policies are called {name!r}. Name each, as NAME=POLICY.")
        named[name] = policy or name
    if path := out and checked_path(out, *_ENDINGS):
        require("plot")
    result = compare(named, **keywords(**flags))
    print(_as_json(result) if json else result)
    if path:
        result.plot(path)
        print(f"Wrote {path}", file=sys.stderr if json else sys.stdout)


def _as_json(result: PolicyComparison) -> str:
    return json.dumps(result.to_dict())


def _opened(
    stack: contextlib.ExitStack,
    policies: Mapping[str, Any],
    env: Any,
    seed: int,
    stochastic: bool,
    settings: dict[str, Any],
) -> dict[str, Evaluator]:
    """Open each policy on the same task, so that bad input is refused before any episode is played."""
    given = {str(name): resolve_policy(policy) for name, policy in policies.items()}
    rules = [name for name, policy in given.items() if is_rule(policy)]
    folders = [name for name in given if name not in rules and isinstance(given[name], (str, os.PathLike))]
    # Where no policy can obey a keyword, all get it, and so refuse it.
    loading = {key: settings.pop(key) for key in LOAD_KEYWORDS if key in settings and folders}

    def open_one(name: str, **own: Any) -> Evaluator:
        own = {"env": env, "seed": seed} | settings | own | (loading if name in folders else {})
        try:
            return stack.enter_context(open_evaluator(given[name], **own))
        except InputError as error:
            raise InputError(f"{printable(name)}: {error}") from None

    runs = {name: open_one(name) for name in given if name not in rules}
    task = _task_of(runs, env) if runs else {"stochastic": stochastic}
    guided = {name: _random_beside(runs, seed) for name in rules if not callable(given[name])}
    opened = {name: runs.get(name) or guided.get(name) or open_one(name, **task) for name in given}
    _check_same_returns(opened)
    environments = [one.environment for one in opened.values()]
    metrics = {  # All report what any of them does.
        "log_info": list(dict.fromkeys(key for one in environments for key in one.settings.log_info)),
        "cost_limits": {key: x for one in environments for key, x in one.settings.cost_limits.items()},
    }
    for environment in environments:
        environment.settings = environment.settings.model_copy(update=metrics)
    if environments[0].is_turn_based and settings.get("opponent") is None:  # Each run has its own default.
        return _opened(stack, given, env, seed, stochastic, settings | loading | {"opponent": RANDOM})
    return opened


def _random_beside(runs: Mapping[str, Evaluator], seed: int) -> Evaluator | None:
    """Return random play in the environment of a run that knows which actions are valid, if there is one.

    The run's wrappers may add the action mask, and only its `pointer` tells that an action picks an entity.
    """
    for run in runs.values():
        environment, policies = run.environment, run.agent.policies.values()
        pointer = next((one.sets.pointed.removeprefix("obs/") for one in policies if one.sets.pointed), None)
        has_masks = environment.masked_agents or any(one.mask_in_obs for one in policies)
        if (pointer or has_masks) and not environment.is_turn_based:
            return Evaluator(StandIn.random(environment, seed, pointer), environment, 1)
    return None


def _task_of(runs: Mapping[str, Evaluator], env: Any) -> dict[str, Any]:
    """Return the keywords with which a function meets the runs' task. Refuse runs whose tasks differ."""

    def task(evaluator: Any) -> dict[str, Any]:
        own = evaluator.environment.settings
        found = own.model_dump(include={"env_kwargs", "sticky_actions", "vectorize", "autoreset_mode"})
        return found | {"env": evaluator.agent.config.env if env is None else env}

    (first, ours), *others = ((name, task(one)) for name, one in runs.items())
    if env is None and ours["env"] == NOT_IMPORTABLE:
        raise InputError(f"The environment of {first!r} has no name to import. Pass it as env=.")
    for name, theirs in others:
        kwargs = [{f"env_kwargs.{key}": x for key, x in one["env_kwargs"].items()} for one in (ours, theirs)]
        one, other = ours | kwargs[0], theirs | kwargs[1]
        keys = ["env", "sticky_actions", "vectorize", *kwargs[0] | kwargs[1]]
        if odd := [key for key in keys if repr(one.get(key, ...)) != repr(other.get(key, ...))]:
            raise InputError(
                f"{first!r} and {name!r} would play different tasks, as their runs differ in "
                f"{printable(', '.join(odd))}. Give one value for all, as a keyword or with --set."
            )
    return ours


def _check_same_returns(evaluators: Mapping[str, Evaluator]) -> None:
    """Refuse policies whose returns would measure different things."""

    def basis(evaluator: Evaluator) -> tuple[list[Any], set[str]]:
        environment = evaluator.environment
        if environment.tasks:
            raise InputError(
                f"compare plays one task, and there are several: {', '.join(environment.tasks)}. Choose one, "
                "with env= or --env."
            )
        wrappers = [
            (kind, arguments)
            for one in environment.settings.wrappers
            for name, arguments in ({one: {}} if isinstance(one, str) else one).items()
            if isinstance(kind := resolve(name), type) and issubclass(kind, _CHANGING_RETURNS)
        ]
        return wrappers, set(evaluator.agent.policy_of or evaluator.agent.fixed)

    (first, ours), *others = ((name, basis(one)) for name, one in evaluators.items())
    for name, theirs in others:
        if ours[0] != theirs[0]:
            kinds = ", ".join(dict.fromkeys(kind.__name__ for kind, _ in ours[0] + theirs[0]))
            raise InputError(
                f"The returns of {first!r} and {name!r} cannot be compared, since they differ in wrappers "
                f"that change rewards or the time limit: {kinds}. Pass wrappers=, which replace each run's."
            )
        if ours[1] != theirs[1]:
            raise InputError(
                f"{first!r} plays for the agents {sorted(ours[1])} and {name!r} for {sorted(theirs[1])}, so "
                "their returns cannot be compared. Evaluate a run with fixed_agents= to put a rule in a role."
            )
