"""The one loop that plays episodes with fixed weights, who can play in it, and evaluation on top of it."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import statistics
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents._runtime import cores, seed_everything, streams_preserved
from parl_agents.actors.runner import open_runner
from parl_agents.config.policy_mapping import with_mask
from parl_agents.data.rollout import ActionOutput, Episode
from parl_agents.envs import costs
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.vector import SOLO, SUCCESS, EnvStep, Observed
from parl_agents.errors import InputError, TrainingError

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent
    from parl_agents.agents.fixed import Fixed

_MOST_ENVS = 10
MOST_STEPS = 100_000
"""An episode that has not ended by now is scored as it stands: a greedy policy can loop for ever.

A longer time limit that the environment declares takes its place.
"""


class Played(NamedTuple):
    """One step of `play`."""

    steps: dict[str, EnvStep]
    episodes: dict[int, Episode]
    """Maps each environment whose episode has ended in this step to that episode."""
    outputs: dict[str, ActionOutput]
    """What each agent did."""
    seen: dict[str, Observed]
    """What each agent saw before it acted."""


def play(
    agent: LearningAgent | StandIn,
    environment: Environment,
    seeds: Sequence[int],
    most_steps: int | None = None,
    **options: Any,
) -> Generator[Played, None, None]:
    """Play in one parallel environment for each seed. Close the generator to close them.

    It yields an empty `Played` once the environments are reset, and then one after each step.

    Args:
        most_steps: If given, each environment plays one episode, which is cut off after so many steps.
            Otherwise play never ends.
        options: Keywords of `open_runner`, such as `greedy`, `opponents` or `make`.
    """
    with contextlib.closing(open_runner(agent, environment, seeds, cores(), **options)) as runner:
        yield Played({}, {}, {}, {})
        is_new = True
        active = None if most_steps is None else np.ones(len(seeds), bool)
        for count in itertools.count(1):
            if is_new and isinstance(agent, StandIn):
                agent.begin_episode()
            seen = dict(runner.observed)
            outputs, steps, episodes = runner.step(active)
            is_new = bool(episodes)
            if active is not None:
                active[list(episodes)] = False
                if count == most_steps:
                    episodes |= {i: runner.episode(i) for i in np.flatnonzero(active).tolist()}
                    active[:] = False
            yield Played(steps, episodes, outputs, seen)
            if active is not None and not active.any():
                return


class StandIn:
    """Takes an agent's place in `play`, with a fixed agent for each of the environment's and no network.

    A function may have state, so a stand-in plays in one parallel environment.

    Args:
        make: It makes the fixed agent for an agent's name and action space.
        begin_episode: `play` calls it before the first action of each episode.
    """

    def __init__(
        self,
        environment: Environment,
        make: Callable[[str, Any], Any],
        begin_episode: Callable[[], Any] = lambda: None,
    ) -> None:
        by_agent = environment.action_space.spaces if environment.agents else {SOLO: environment.action_space}
        with streams_preserved():  # A fixed agent makes a layer, which draws its first weights.
            self.fixed = {name: make(name, space) for name, space in by_agent.items()}
        self.policies: dict[str, Any] = {}
        self.policy_of: dict[str, str] = {}
        self.begin_episode = begin_episode

    @staticmethod
    def random(environment: Environment, seed: int, pointer: str | None = None) -> StandIn:
        """Return a player that draws uniformly among the actions that the mask allows.

        With `pointer`, the action picks an entity of that set, and absent entities are never drawn.
        """
        from parl_agents.agents.fixed import Random, as_entity_mask  # It loads Paddle.

        seeds = itertools.count(seed, 1 << 64)  # One for each agent.

        def make(name: str, space: Any) -> Fixed:
            own_seed, observed = next(seeds), environment.observation_space
            (own := copy.deepcopy(space)).seed(own_seed)
            observed = observed[name] if environment.agents else observed
            return Random(own, as_entity_mask(observed, space, pointer) if pointer else _itself, own_seed)

        return StandIn(environment, make)

    @staticmethod
    def of_function(environment: Environment, function: Callable[..., Nest]) -> StandIn:
        """Return a player that asks `function(obs)` or `function(obs, action_mask)` for each agent.

        If the function has a method `reset`, that is called as each episode begins.
        """
        from parl_agents.agents.fixed import Scripted  # It loads Paddle.

        if isinstance(function, type):
            raise InputError(f"{function.__name__} is a class. Pass an instance of it, or a function.")
        ask, reset = with_mask(function), getattr(function, "reset", lambda: None)
        return StandIn(environment, lambda _, space: Scripted(space, _itself, ask), reset)


def _itself(obs: Nest) -> Nest:
    return obs


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`: returns and metrics of whole episodes. On Atari, those are whole games."""

    returns: list[float]
    """The sum of each episode's raw rewards. With several agents, it is the mean over those that learned."""
    lengths: list[int]
    """The number of steps in each episode."""
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    """With several agents, this maps each to its returns in the episodes that it took part in."""
    info: dict[str, list[float]] = field(default_factory=dict)
    """This maps `is_success` and each key of `log_info` to its last value in each episode, or to NaN."""
    outcomes: list[int] = field(default_factory=list)
    """A turn-based game gives 1 for a win, 0 for a draw and -1 for a loss of the agent's side."""
    tasks: dict[str, Evaluation] = field(default_factory=dict)
    """With several tasks, this has the result of each. The other lists hold one task after another."""
    costs: dict[str, list[float]] = field(default_factory=dict)
    """This maps each key of `cost_limits` that the environment reports to its sum in each episode."""

    @property
    def score(self) -> float | dict[str, float]:
        """The score that chooses the best checkpoint: `mean_return`, or with several tasks that of each."""
        return {name: one.mean_return for name, one in self.tasks.items()} or self.mean_return

    def by_episode(self) -> dict[str, Sequence[float]]:
        """Return each metric's value in each episode, or NaN, by the name that its mean is logged under."""
        found: dict[str, Sequence[float]] = {"return": self.returns}
        if SUCCESS in self.info:
            found["success_rate"] = [one > 0 for one in self.info[SUCCESS]]
        if self.outcomes:
            found["win_rate"] = [one == 1 for one in self.outcomes]
        found |= {f"cost/{key}": sums for key, sums in self.costs.items()}
        return found | {f"info/{key}": self.info[key] for key in self.mean_info}

    def metrics(self) -> dict[str, float]:
        """Return the means by the names under which a run logs them after `eval_`, with `NAME/TASK`."""
        found = {name: _mean_of_known(values) for name, values in self.by_episode().items()}
        for task, one in self.tasks.items():
            found |= {f"{name}/{task}": value for name, value in one.metrics().items()}
        return found

    @property
    def success_rate(self) -> float | None:
        """The share of episodes that succeeded, or None if the environment gives no `is_success`."""
        return self.metrics().get("success_rate")

    @property
    def win_rate(self) -> float | None:
        """The share of games that the agent won, or None unless they are turn-based."""
        return self.metrics().get("win_rate")

    @property
    def mean_info(self) -> dict[str, float]:
        """The mean of each key of `log_info`, over the episodes that have it."""
        known = (key for key, values in self.info.items() if not all(map(math.isnan, values)))
        return {key: _mean_of_known(self.info[key]) for key in known if key != SUCCESS}

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return statistics.fmean(self.returns)

    @property
    def std_return(self) -> float:
        """The population standard deviation of `returns`."""
        return statistics.pstdev(self.returns)


def _mean_of_known(values: Sequence[float]) -> float:
    known = [one for one in values if not math.isnan(one)]
    return statistics.fmean(known) if known else math.nan


@dataclass(frozen=True)
class Evaluator:
    """An agent, and what it is evaluated on."""

    agent: LearningAgent | StandIn
    environment: Environment
    most_envs: int
    """At most so many parallel environments are open at once."""
    opponents: Mapping[str, Fixed] = field(default_factory=dict)
    """In a turn-based game, they move for each player on whose side the agent is not."""
    watch: Callable[[Played], None] = lambda _: None
    """It is called after each step."""

    def is_greedy(self, stochastic: bool) -> bool:
        """Tell whether the agent will act greedily. If it cannot sample as asked, a warning says so."""
        if isinstance(self.agent, StandIn):
            return True
        if stochastic and not self.agent.alg.can_sample:
            warnings.warn(
                f"A policy of {type(self.agent.alg).__name__} has no noise, so it plays greedily.",
                stacklevel=4,
            )
            return True
        return not stochastic

    def evaluate(
        self, episodes: int, seed: int, greedy: bool, stream: Stream = Stream.EVALUATION
    ) -> Evaluation:
        """Play each episode from a seed of its own to its end, so that short ones are not favoured.

        With several tasks, each gets that many `episodes`. The global random streams are left as they were.
        """
        by_task = {
            name: replace(self, environment=task)._play(episodes, seed, greedy, stream)  # noqa: SLF001
            for name, task in self.environment.tasks.items()
        }
        played = list(itertools.chain(*by_task.values())) or self._play(episodes, seed, greedy, stream)
        result = replace(
            self._summed(played), tasks={name: self._summed(own) for name, own in by_task.items()}
        )
        return self._without_unreported(result, seed) if stream == Stream.EVALUATION else result

    def _without_unreported(self, result: Evaluation, seed: int) -> Evaluation:
        """Leave out each cost that is 0 only because the environment does not report it.

        An environment may report a cost only when there is one, so random play has to tell the two apart.
        """
        if not (zero := [key for key, sums in result.costs.items() if not any(sums)]):
            return result
        with streams_preserved():
            missing = costs.search(self.environment, zero, seed).missing
        return replace(result, costs={key: sums for key, sums in result.costs.items() if key not in missing})

    def _play(self, episodes: int, seed: int, greedy: bool, stream: Stream) -> list[Episode]:
        options: Any = {"greedy": self.is_greedy(stochastic=not greedy), "opponents": self.opponents}
        seeds = env_seeds(seed, stream, episodes)
        width = min(self.most_envs, _MOST_ENVS, self.environment.most_copies or _MOST_ENVS)
        most = max(MOST_STEPS, self.environment.time_limit or 0)
        played: list[Episode] = []
        with streams_preserved(), contextlib.ExitStack() as stack:
            seed_everything(seed, *([] if stream == Stream.EVALUATION else [stream]))
            in_turn = seeds if isinstance(self.agent, StandIn) else ()
            with _opening(stream):
                environment = stack.enter_context(self.environment.kept_open(min(width, episodes), in_turn))
            for start in range(0, episodes, width):
                batch = seeds[start : start + width]
                with contextlib.closing(
                    play(self.agent, environment, batch, most, first_side=start, **options)
                ) as steps:
                    with _opening(stream):
                        next(steps)
                    ended: dict[int, Episode] = {}
                    for step in steps:
                        ended |= step.episodes
                        self.watch(step)
                played += [ended[i] for i in range(len(batch))]
        if most != self.environment.time_limit and (cut := sum(one.length >= most for one in played)):
            warnings.warn(
                f"{cut} of {episodes} episodes were cut off after {most:,} steps, and scored so far.",
                stacklevel=2,
            )
        return played

    def _summed(self, played: list[Episode]) -> Evaluation:
        environment = self.environment
        keys = dict.fromkeys([*environment.settings.log_info, *(key for one in played for key in one.info)])
        return Evaluation(
            [one.score for one in played],
            [one.length for one in played],
            {name: [one.scores[name] for one in played if name in one.scores] for name in environment.agents},
            {key: [one.info.get(key, math.nan) for one in played] for key in keys},
            [one.outcome for one in played if one.outcome is not None],
            costs={key: [one.costs[key] for one in played] for key in environment.settings.cost_limits},
        )


@contextlib.contextmanager
def _opening(stream: Stream) -> Iterator[None]:
    """Name the cure if an evaluation during training cannot open its environments."""
    try:
        yield
    except Exception as error:
        if stream != Stream.VALIDATION:
            raise
        raise TrainingError(
            "eval_every needs a copy of the environment beside training's, which did not open: "
            f"{error!r}. If the simulator allows one copy in a process, set actors to num_envs, which "
            "moves training's into workers. If it allows one in all, set eval_every=null and evaluate "
            "after the run."
        ) from error


def format_return(value: float) -> str:
    """Format a return with two decimals, or with two significant digits if those would be lost."""
    return f"{value:.2g}" if 0 < abs(value) < 0.1 else f"{value:.2f}"


def check_spaces(trained: Any, environment: Any) -> None:
    """Raise an `InputError` unless the `trained` agent can act in the environment's spaces."""
    for name in ("observation_space", "action_space"):
        ours, found = getattr(trained, name), getattr(environment, name)
        check_space(name, ours, found, f"The run's {name} is {ours}, but this environment's is {found}.")


def check_space(name: str, trained: Any, found: Any, both: str) -> None:
    """Raise an `InputError` unless a policy for the space `trained` fits `found`.

    The bounds of observations may differ.

    Args:
        name: `observation_space` or `action_space`.
        both: A sentence that names the two spaces, with which each message begins.
    """
    if spaces.layout(trained) != spaces.layout(found):
        raise InputError(both)
    ours, theirs = (nests.named_leaves(spaces.as_nest(space), "") for space in (trained, found))
    for path, part in ours.items():
        if not np.array_equal(getattr(part, "start", 0), getattr(theirs[path], "start", 0)):
            raise InputError(both)
        if name == "action_space":
            _compare_actions(part, theirs[path], both)
        elif spaces.image_shape(part) and (part.dtype == np.uint8) != (theirs[path].dtype == np.uint8):
            _compare_images(part, theirs[path], both)


def _compare_images(trained: Any, found: Any, both: str) -> None:
    if not (isinstance(found, Box) and np.all((trained.low == found.low) & (trained.high == found.high))):
        raise InputError(
            f"{both} Only one has uint8 images, and their ranges differ. Convert the images in a wrapper to "
            "the dtype and range that the policy was trained on."
        )


def _compare_actions(trained: Any, found: Any, both: str) -> None:
    if not (isinstance(trained, Box) or isinstance(found, Box)):
        return
    (low, high), (least, most) = (
        (0, 1) if isinstance(part, MultiBinary) else (part.low, part.high) for part in (trained, found)
    )
    # Equal bounds may have been rounded to different precisions.
    same_low, same_high = np.isclose(low, least, 1e-6, 0), np.isclose(high, most, 1e-6, 0)
    fits = np.all((same_low | (low > least)) & (same_high | (high < most)))
    if not fits or (trained.dtype.kind == "f" and found.dtype.kind != "f"):
        raise InputError(f"{both} The policy's actions would fall outside it.")
    if not np.all(same_low & same_high):
        warnings.warn(f"{both} The policy keeps to the bounds that it was trained with.", stacklevel=2)
