"""What makes a checkpoint the best one: it keeps the limits, and has the best value of `best_by`."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from parl_agents.config import config_file, recipes, seals
from parl_agents.config.config import Config
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.errors import InputError, unknown
from parl_agents.training.evaluation import Evaluation
from parl_agents.training.stats import Result, RunStats

_log = logging.getLogger(__name__)
_OF_EPISODES = ("mean_return", "mean_length", "success_rate", "win_rate", "info/", "cost/")
_BUILT_IN = """
    steps seconds steps_per_second episodes updates gradient_updates policy_lag saving_seconds learning_share
    mean_return mean_length success_rate win_rate rating return_spread mean_bonus dormant_units
    entropy entropy_coeff temperature epsilon mean_scale kl clip_fraction clip_range clipped_rho
    learning_rate grad_norm mean_value explained_variance conservative_gap popart_mean popart_std weight
""".split()  # noqa: SIM905
"""The metrics of built-in algorithms beside their losses. An agent's or a task's name may come with them."""
_PATIENCE = 10
"""After this many updates of learning, an algorithm has logged all its metrics."""


class Criterion:
    """Scores the present weights of a run with this `config`. With a callback, any metric may yet come."""

    def __init__(self, config: Config, has_callback: bool = False) -> None:
        self._config, self._has_callback, self.limits = config, has_callback, config.environment.cost_limits
        self._best_by = config.run.best_by or config.recipe.family.best_by(config)
        self.name = self._best_by and self._best_by.removeprefix("-")
        """The metric, or None for the return."""
        self.has_constraints = bool(self.limits)
        self._seen, self._updates = set[str](), 0

    def describe(self, stats: RunStats) -> dict[str, Any]:
        """Return what a checkpoint keeps of the criterion. Scores can be compared while this is the same."""
        s, flat = self._config.run, self._config.flat()
        usual = "eval_return" if s.eval_every else "mean_return" if stats.rating is None else "rating"
        described: dict[str, Any] = {"best_by": self._best_by or usual}
        described |= {"cost_limits": self.limits, "evaluated": bool(s.eval_every)} if self.limits else {}
        if not s.eval_every:
            return described
        held_out = {key: flat[key] for key in ("eval_env_kwargs", "eval_opponent") if flat.get(key)}
        signature = seals.sign(config_file.dumps(held_out)) if held_out else ""
        return described | {"eval_episodes": s.eval_episodes, "eval_on": signature}

    def result(self, stats: RunStats, metrics: Mapping[str, Any], played: Evaluation | None) -> Result | None:
        """Return the result of the weights after an update, or None unless all of it is known.

        Args:
            metrics: The update's.
            played: The evaluation that has just ended, if any.
        """
        evaluates = bool(self._config.run.eval_every)
        score = played.score if played else None if evaluates else stats.score
        if self.name:
            known = stats.summary() | dict(metrics)
            self._seen |= known.keys()
            if self.name.startswith(_OF_EPISODES) and stats.full_mean_return is None:
                return None
            if (value := known.get(self.name)) is None or not math.isfinite(value):
                return None
            if self._best_by != ("eval_return" if evaluates else "mean_return") or stats.rating is not None:
                score = float(value if self.name == self._best_by else -value)
        if score is None:
            return None
        costs = self.costs(stats, played)
        return None if self.limits and not costs else Result(score, costs)

    def costs(self, stats: RunStats, played: Evaluation | None) -> dict[str, float]:
        """Return the costs that are held against the limits, or nothing if they are not known now."""
        if played:
            return {key: _upper_bound(played.costs[key]) for key in self.limits}
        if self._config.run.eval_every or stats.full_mean_return is None:
            return {}
        return {key: _upper_bound(stats.recent_figures[f"cost/{key}"]) for key in self.limits}

    def accepts(self, stats: RunStats, played: Evaluation | None) -> bool:
        """Return whether the present weights are known to keep all limits."""
        costs = self.costs(stats, played)
        return all(costs.get(key, math.inf) <= limit for key, limit in self.limits.items())

    def conclude(
        self,
        stats: RunStats,
        played: Evaluation | None,
        end_with_best: Callable[[], RunStats | None],
        say: Callable[[str], None],
    ) -> None:
        """End the run with its best weights if the last ones are further from keeping the limits."""
        costs = self.costs(stats, played)
        if costs and stats.is_nearer(costs, self.limits) is False and (best := end_with_best()):
            say(f"The last weights break cost_limits, so the run ends with those of step {best.steps:,}.")
            costs, stats.held_out = best.best_costs, best.held_out | {"policy_steps": best.steps}
        for key in [key for key in costs if costs[key] > self.limits[key]]:
            _log.warning(
                f"The policy does not keep cost_limits: {key} may be {costs[key]:g}, and its limit is "
                f"{self.limits[key]:g}. Resume it with more steps, or check that the limit can be kept."
            )

    def is_held_out(self, metrics: Mapping[str, Any]) -> bool:
        """Return whether the criterion goes by held-out data, and these metrics have its rare figure."""
        return self.name in metrics and str(self.name).startswith("held_out_")

    def check(self, environment: EnvironmentSpec) -> None:
        """Refuse a name that this run cannot log. With a user's code in it, `watch` has to find that out."""
        config, name, own = self._config, self.name, self._own_names(environment)
        if not name or name in own or self._has_callback or not config.run.best_by:
            return
        if name.startswith("eval_") and not config.run.eval_every:
            raise InputError(f"best_by names {name}, which only evaluations give. Set eval_every.")
        is_built_in = config.algorithm in recipes.algorithms() and not config.has_own_model
        may_come = name.endswith("_loss") or name.startswith("held_out") or {*name.split("/")} & {*_BUILT_IN}
        if name.startswith(("eval_", "info/", "cost/", "multiplier/")) or (is_built_in and not may_come):
            hint = " A key of info has to be in log_info, and is then logged as info/KEY."
            raise InputError(f"{unknown('metric in best_by:', name, [*own, *_BUILT_IN])}{hint}")

    def watch(self, stats: RunStats, is_over: bool = False) -> None:
        """Refuse a name that has not been logged, once it is known that it never will be."""
        if not (name := self.name) or name in self._seen or not self._seen or stats.best is not None:
            return
        self._updates += stats.steps > getattr(self._config.learner, "learning_starts", 0)
        may_come = name.startswith((*_OF_EPISODES, "eval_", "held_out_"))
        if is_over and (name in _OF_EPISODES or not self._config.run.best_by):
            _log.warning(f"The run never logged {name}, so no checkpoint is the best by it.")
        elif is_over or (self._updates >= _PATIENCE and not (may_come or self._has_callback)):
            raise InputError(
                f"best_by names {name!r}, which the run has not logged. It has: "
                f"{', '.join(sorted(self._seen))}. Resume it with one of those as best_by."
            )

    def _own_names(self, environment: EnvironmentSpec) -> list[str]:
        """Return the metrics whose names follow from the settings."""
        sums = [f"info/{key}" for key in environment.settings.log_info]
        sums += [f"cost/{key}" for key in self.limits]
        evaluated = [f"eval_{name}" for name in ("return", "success_rate", "win_rate", *sums)]
        names = sums + evaluated * bool(self._config.run.eval_every)
        names += [f"{name}/{task}" for name in names for task in environment.tasks]
        return names + [f"multiplier/{key}" for key in self.limits]


def _upper_bound(sums: Sequence[float]) -> float:
    """Return the mean plus its standard error, since the best of many means is likely to be a lucky one."""
    return statistics.fmean(sums) + (statistics.stdev(sums) / math.sqrt(len(sums)) if len(sums) > 1 else 0.0)
