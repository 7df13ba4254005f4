"""Random play, from which an agent learns what an average frame looks like."""

from __future__ import annotations

from typing import TYPE_CHECKING

from parl_agents import _nests as nests
from parl_agents._runtime import cores
from parl_agents.envs.environment import Environment, Stream, env_seeds

if TYPE_CHECKING:
    from parl_agents.agents.policy import PolicyAgent

_ENVS, _STEPS, _STEPS_AT_ONCE = 4, 800, 50


def fit_mean_frame(agent: PolicyAgent, environment: Environment, seed: int) -> None:
    """Play 3,200 steps if the agent needs a mean frame. They are not learned from, and not counted."""
    observations = agent._preprocessing.observations
    if not observations.needs_frames:
        return
    seeds = env_seeds(seed, Stream.RANDOM_PLAY, _ENVS)
    envs = environment.make_vector(seeds, cores())
    try:
        observed = envs.reset()
        for _ in range(_STEPS // _STEPS_AT_ONCE):
            seen = []
            for _ in range(_STEPS_AT_ONCE):
                # An untrained policy is close to uniform, and unlike a space's own samples it obeys masks.
                observed = envs.step(
                    agent.act(observed.obs, action_mask=observed.action_mask).action
                ).observed
                seen.append(observed.obs)
            observations.fit_frames(nests.concatenate(seen))
    finally:
        envs.close()
