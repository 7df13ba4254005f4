"""QMIX, VDN and MADDPG with their recipes: the mean return of 100 greedy episodes.

python benchmarks/teams.py two-step --seeds 0 1 2 [--set mixer=vdn]
python benchmarks/teams.py foraging[-tuned]    # needs lbforaging
python benchmarks/teams.py speaker-listener
"""

import argparse
import tempfile
import time

import numpy as np
import yaml
from gymnasium import spaces
from pettingzoo import ParallelEnv

import parl_agents as pa


class TwoStep(ParallelEnv):
    """Rashid et al. (2018): the first agent chooses a game, one that pays 7 or one that pays 0, 1 or 8."""

    metadata = {"name": "two_step"}  # noqa: RUF012
    possible_agents = ("first", "second")
    state_space = spaces.Discrete(3)

    def observation_space(self, agent):
        return self.state_space

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return self._game

    def reset(self, seed=None, options=None):
        self.agents, self._game = list(self.possible_agents), 0
        return self._each(0), self._each({})

    def step(self, actions):
        if over := self._game > 0:
            reward, self.agents = 7 if self._game == 1 else (0, 1, 8)[sum(actions.values())], []
        else:
            reward, self._game = 0, 1 + actions["first"]
        return tuple(map(self._each, (self._game, float(reward), over, False, {})))

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)


FORAGING = "Foraging-8x8-2p-2f-coop-v3"
FOR_RARE_REWARDS = {"n_step": 5, "gamma": 0.95, "prioritized": True, "buffer_size": 500_000, "num_envs": 32}
FOR_RARE_REWARDS |= {"exploration_steps": 200_000, "final_epsilon": 0.1}
TASKS = {
    # As in the paper: 10,000 steps, all of them at random.
    "two-step": ("qmix", TwoStep, {"steps": 10_000, "final_epsilon": 1.0}),
    "foraging": ("qmix", FORAGING, {"steps": 2_000_000}),
    "foraging-tuned": ("qmix", FORAGING, {"steps": 2_000_000} | FOR_RARE_REWARDS),
    "speaker-listener": ("maddpg", "mpe2.simple_speaker_listener_v4:parallel_env", {"steps": 200_000}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    changes = {key: yaml.safe_load(value) for key, value in (one.split("=", 1) for one in arguments.set)}
    algorithm, env, settings = TASKS[arguments.task]
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as out:
            started = time.process_time()
            run = pa.train(algorithm, env, seed=seed, out=out, quiet=True, **settings | changes)
            seconds, result = time.process_time() - started, pa.evaluate(run.dir, 100, env=env)
        total = np.sum([np.mean(returns) for returns in result.agent_returns.values()])
        print(
            f"seed {seed} {changes}: {result.mean_return:.2f} each, {total:.2f} in all, {seconds:.0f} s",
            flush=True,
        )
