"""The one loop that plays episodes with fixed weights, who can play in it, and evaluation on top of it."""

from __future__ import annotations

import contextlib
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
from parl_agents.data.columns import is_inside
from parl_agents.data.rollout import ActionOutput, Episode, PolicyInput
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.vector import SOLO, SUCCESS, EnvStep
from parl_agents.errors import InputError, TrainingError
from parl_agents.preprocessors import actions

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent
    from parl_agents.agents.fixed import Fixed

_MOST_ENVS = 10
MOST_STEPS = 100_000
"""An episode that has not ended by now is scored as it stands: a greedy policy can loop for ever.

A longer time limit that the environment declares takes its place.
"""


class Played(NamedTuple):
    """One step of `play`: each agent's `EnvStep`, and by environment the episodes that ended in it."""

    steps: dict[str, EnvStep]
    episodes: dict[int, Episode]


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
        yield Played({}, {})
        active = None if most_steps is None else np.ones(len(seeds), bool)
        for count in itertools.count(1):
            _, steps, episodes = runner.step(active)
            if active is not None:
                active[list(episodes)] = False
                if count == most_steps:
                    episodes |= {i: runner.episode(i) for i in np.flatnonzero(active).tolist()}
                    active[:] = False
            yield Played(steps, episodes)
            if active is not None and not active.any():
                return


class StandIn:
    """Takes an agent's place in `play`, with a rule for each of the environment's agents and no network.

    `choose(action_space, obs, action_mask)` returns a batch of actions.
    """

    def __init__(self, environment: Environment, choose: Callable[[Any, Nest, np.ndarray], Nest]) -> None:
        by_agent = environment.action_space.spaces if environment.agents else {SOLO: environment.action_space}
        self.fixed = {name: _Rule(space, choose) for name, space in by_agent.items()}
        self.policies: dict[str, Any] = {}
        self.policy_of: dict[str, str] = {}

    @staticmethod
    def random(environment: Environment, seed: int) -> StandIn:
        """Return a player that draws uniformly among the actions that the mask allows."""
        generator = np.random.default_rng(seed)
        environment.action_space.seed(seed)
        return StandIn(environment, lambda space, obs, mask: actions.at_random(space, mask, generator))

    @staticmethod
    def of_function(environment: Environment, function: Callable[..., Nest]) -> StandIn:
        """Return a player for a lone agent that asks `function(obs)`, or `function(obs, action_mask)`."""
        ask = with_mask(function)
        casts = nests.map_leaves(_cast_to, spaces.as_nest(environment.action_space))

        def as_element(space: Any, action: Any) -> Nest:
            try:
                return nests.map_leaves(lambda cast, given: cast(given), casts, action)
            except (KeyError, IndexError, TypeError, ValueError):
                raise InputError(f"The function chose {action!r}, which is not in {space}.") from None

        def choose(space: Any, obs: Nest, masks: np.ndarray) -> Nest:
            chosen = (ask(nests.index(obs, i), mask) for i, mask in enumerate(masks))
            return nests.stack([as_element(space, action) for action in chosen])

        return StandIn(environment, choose)


class _Rule(NamedTuple):
    """Acts for one agent, as a `Fixed` policy does."""

    space: Any
    choose: Callable[[Any, Nest, np.ndarray], Nest]

    def initial_state(self, batch: int) -> Nest:
        return ()

    def act(self, given: PolicyInput, greedy: bool) -> ActionOutput:
        mask = actions.allowed(self.space, given.obs, given.action_mask)
        return ActionOutput(self.choose(self.space, given.obs, mask), (), (), {})


def _cast_to(space: Any) -> Callable[[Any], np.ndarray]:
    """Return a function that gives a value the shape and dtype of a simple space, or raises `ValueError`.

    It clips a value that is a little outside the bounds.
    """
    is_near = is_inside(space)

    def cast(value: Any) -> np.ndarray:
        given = np.reshape(value, space.shape)
        if not (is_near(given) & np.isfinite(given)).all():
            raise ValueError
        given = given.clip(space.low, space.high) if isinstance(space, Box) else given
        if not np.allclose(own := np.array(given, space.dtype), given):
            raise ValueError
        return own

    return cast


@dataclass(frozen=True)
class Evaluation:
    """The raw returns and the lengths of whole episodes. On Atari, those are whole games."""

    returns: list[float]
    """With several agents, each is the mean over those that learned."""
    lengths: list[int]
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    """With several agents, this maps each to its returns in the episodes that it took part in."""
    info: dict[str, list[float]] = field(default_factory=dict)
    """Maps `is_success` and each key of `log_info` to its last value in each episode, or to NaN."""
    outcomes: list[int] = field(default_factory=list)
    """A turn-based game gives 1 for a win, 0 for a draw and -1 for a loss of the agent's side."""
    tasks: dict[str, Evaluation] = field(default_factory=dict)
    """With several tasks, this has the result of each. The lists above hold one task after another."""

    @property
    def score(self) -> float | dict[str, float]:
        """What the best checkpoint goes by: `mean_return`, or with several tasks that of each."""
        return {name: one.mean_return for name, one in self.tasks.items()} or self.mean_return

    def metrics(self) -> dict[str, float]:
        """Return the means by the names under which a run logs them after `eval_`, with `NAME/TASK`."""
        found = {"return": self.mean_return, "success_rate": self.success_rate, "win_rate": self.win_rate}
        found |= {f"info/{key}": mean for key, mean in self.mean_info.items()}
        for task, one in self.tasks.items():
            found |= {f"{name}/{task}": value for name, value in one.metrics().items()}
        return {name: value for name, value in found.items() if value is not None}

    @property
    def success_rate(self) -> float | None:
        """The share of episodes that succeeded, or None if the environment gives no `is_success`."""
        return statistics.fmean(one > 0 for one in self.info[SUCCESS]) if SUCCESS in self.info else None

    @property
    def win_rate(self) -> float | None:
        """The share of games that the agent won, or None unless they are turn-based."""
        return self.outcomes.count(1) / len(self.outcomes) if self.outcomes else None

    @property
    def mean_info(self) -> dict[str, float]:
        """The mean of each key of `log_info`, over the episodes that have it."""
        known = {key: [one for one in values if not math.isnan(one)] for key, values in self.info.items()}
        known.pop(SUCCESS, None)
        return {key: statistics.fmean(values) for key, values in known.items() if values}

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return statistics.fmean(self.returns)

    @property
    def std_return(self) -> float:
        """The population standard deviation of `returns`."""
        return statistics.pstdev(self.returns)


@dataclass(frozen=True)
class Evaluator:
    """An agent, and what it is evaluated on."""

    agent: LearningAgent
    environment: Environment
    most_envs: int
    """At most so many parallel environments are open at once."""
    opponents: Mapping[str, Fixed] = field(default_factory=dict)
    """In a turn-based game, they move for each player on whose side the agent is not."""

    def is_greedy(self, stochastic: bool) -> bool:
        """Tell whether the agent will act greedily. If it cannot sample as asked, a warning says so."""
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
        return replace(self._summed(played), tasks={name: self._summed(own) for name, own in by_task.items()})

    def _play(self, episodes: int, seed: int, greedy: bool, stream: Stream) -> list[Episode]:
        options: Any = {"greedy": self.is_greedy(stochastic=not greedy), "opponents": self.opponents}
        seeds = env_seeds(seed, stream, episodes)
        width = min(self.most_envs, _MOST_ENVS, self.environment.most_copies or _MOST_ENVS)
        most = max(MOST_STEPS, self.environment.time_limit or 0)
        played: list[Episode] = []
        with streams_preserved(), contextlib.ExitStack() as stack:
            seed_everything(seed, *([] if stream == Stream.EVALUATION else [stream]))
            with _opening(stream):
                environment = stack.enter_context(self.environment.kept_open(min(width, episodes)))
            for start in range(0, episodes, width):
                batch = seeds[start : start + width]
                with contextlib.closing(
                    play(self.agent, environment, batch, most, first_side=start, **options)
                ) as steps:
                    with _opening(stream):
                        next(steps)
                    ended = {i: episode for step in steps for i, episode in step.episodes.items()}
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
