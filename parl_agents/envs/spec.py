"""The description of an environment: all that can be known of it without stepping it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Literal

from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs.calls import WarnOnce
from parl_agents.envs.observations import Selector
from parl_agents.envs.vector import SOLO, check_no_mask_unread
from parl_agents.errors import InputError
from parl_agents.preprocessors import frames
from parl_agents.settings.groups import EnvSettings

NO_ENV = "none"
"""The `env` in the config of a run that has only a dataset."""

Trained = Literal["here", "elsewhere"] | None


class EnvironmentSpec:
    """The spaces, settings and properties of an environment.

    An `Environment` fills them in by examining the real thing. `of_spaces` needs only two spaces.

    Args:
        settings: The environment's settings.
        warn: Gives the warnings about the environment, each once.
        critic_only: The keys of a Dict observation that the actor does not see.
        trained: For a stored run, whether it was trained on this environment or on another. Some checks
            of a new run are then skipped, as far as the stored policy acts as it did.
    """

    observation_space: Any
    """The observation space that a model sees. With several agents, it is a Dict keyed by agent."""
    source_space: Any
    """The space of the observations before frames are preprocessed or views are added, keyed likewise."""
    action_space: Any
    """The action space. With several agents, it is a Dict keyed by agent."""
    kinds: list[str]
    """The names of the recipe sections that apply to this environment, from general to specific."""
    time_limit: int | None = None
    """The largest number of steps that an agent can take in an episode, if the environment declares it."""
    is_turn_based = False
    """Whether it is a PettingZoo AEC environment that has no parallel form."""
    is_vector = False
    """Whether it is a `gymnasium.vector.VectorEnv`, which steps all its parallel environments at once."""
    is_instance = False
    """Whether the user gave an environment that was made already."""
    asks_masks = False
    """Whether action masks come from the method `action_masks()`."""
    most_copies: int | None = None
    """The number of parallel environments in one vector, if that cannot be chosen."""
    own_copies: int | None = None
    """The `num_envs` that the environment comes with, if any."""

    def __init__(
        self, settings: EnvSettings, warn: WarnOnce | None, critic_only: Sequence[str], trained: Trained
    ) -> None:
        self.settings, self.warn = settings, warn or WarnOnce()
        self.critic_only, self.trained = critic_only, trained
        self.agents: list[str] = []
        """The names of the agents, if there are several."""
        self.masked_agents: list[str] = []
        """The agents that get an action mask apart from their observation."""
        self.tasks: dict[str, Any] = {}
        """The `Environment` of each task by its name, if there are several."""

    @staticmethod
    def of_spaces(
        observation_space: Any,
        action_space: Any,
        critic_only: Sequence[str] = (),
        *,
        warn: WarnOnce | None = None,
        trained: Trained = None,
        **settings: Any,
    ) -> EnvironmentSpec:
        """Describe one agent's environment by its spaces alone, as for a run that has only a dataset."""
        spec = EnvironmentSpec(EnvSettings.parse(settings), warn, critic_only, trained)
        for key in ("env_kwargs", "wrappers"):
            if getattr(spec.settings, key):
                raise InputError(f"{key} needs an environment, and this run has none.")
        spec.refuse_vector_settings()
        spec.refuse_atari_settings()
        [selected] = Selector(spec.settings.observation_keys, spec.warn, trained)([observation_space])
        spec.set_spaces(selected, action_space)
        if spec.is_unmasked(SOLO, selected, action_space):
            check_no_mask_unread(observation_space)
        spec.observation_space = frames.preprocessed_space(selected, spec.settings)
        spec.kinds = spec.general_kinds()
        return spec

    def check_duplicate(self, user: str) -> None:
        """Raise if `user`, such as a setting, cannot have an environment of its own."""

    def set_spaces(self, observation_space: Any, action_space: Any) -> None:
        """Check and take the spaces of an environment with one agent."""
        if self.settings.central_critic or self.settings.observe_others:
            raise InputError(
                "central_critic and observe_others are for several agents. With one agent, use critic_only "
                "to show keys of a Dict observation only to the critic."
            )
        spaces.check_supported(observation_space, "observation")
        spaces.check_supported(action_space, "action")
        self.observation_space = self.source_space = observation_space
        self.action_space = action_space

    def refuse_vector_settings(self) -> None:
        """Raise if a setting is given that only a vector environment obeys."""
        if self.settings.vectorize:
            raise InputError(
                "vectorize is for an id with a vector_entry_point, and this environment has none. Leave it "
                "out."
            )
        if self.settings.autoreset_mode and not self.trained:
            raise InputError("autoreset_mode is for a vector environment, and this is not one. Leave it out.")

    def refuse_atari_settings(self) -> None:
        """Raise if a setting is given that only an Atari game obeys."""
        if self.settings.sticky_actions or self.settings.terminal_on_life_loss:
            raise InputError(
                "sticky_actions and terminal_on_life_loss are for Atari games with raw screens. Leave them "
                "out."
            )
        if self.settings.noop_max not in (0, EnvSettings().noop_max) and not self.trained:
            raise InputError(
                "noop_max is for Atari games with raw screens, so it has no effect here. Leave it out."
            )

    def is_unmasked(self, agent: str, observation_space: Any, action_space: Any) -> bool:
        """Tell whether an agent is to learn discrete actions for which no mask is read."""
        if agent in self.masked_agents or spaces.MASK_KEY in getattr(observation_space, "spaces", ()):
            return False
        return spaces.options(action_space) > 0 and self.trained != "here"

    def general_kinds(self, module: str = "") -> list[str]:
        """Return the kinds that follow from the spaces, and from the `module` of the simulator's class."""
        observed = nests.leaves(spaces.as_nest(self.source_space))
        boxes = [leaf for leaf in nests.leaves(spaces.as_nest(self.action_space)) if isinstance(leaf, Box)]
        numbers = sum(spaces.size(leaf) for leaf in observed if not spaces.image_shape(leaf))
        has_many_actions = sum(map(spaces.size, boxes)) > 2
        by_agent = self.source_space.values() if self.agents else [self.source_space]
        holds = {
            "default": True,
            "continuous": bool(boxes),
            "many-actions": has_many_actions,
            "high-dimensional": has_many_actions and not self.agents and numbers > 64,
            "tabular": all(map(spaces.choices, observed)),
            "mujoco": module.startswith("gymnasium.envs.mujoco"),
            "classic": module.startswith("gymnasium.envs.classic_control"),
            "goals": spaces.has_goals(self.source_space),
            "pixels": any(map(spaces.image_shape, observed)),
            "grid": all(_actor_sees_grid(space, self.critic_only) for space in by_agent),
        }
        return [kind for kind, held in holds.items() if held]


def _actor_sees_grid(space: Any, critic_only: Collection[str]) -> bool:
    nest = spaces.as_nest(space)
    if isinstance(nest, dict):
        nest = {key: nest[key] for key in nest if key not in (*critic_only, spaces.MASK_KEY)}
    return any(map(spaces.is_grid, nests.leaves(nest)))
