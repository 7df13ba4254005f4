"""PPO's collecting on Gymnasium's NumPy-vectorised CartPole, beside as many single environments.

python benchmarks/vector.py [COPIES]

The policy is untrained, so episodes are short and many end in each step. Times are CPU times.
"""

import statistics
import sys
import time

import gymnasium

from parl_agents._runtime import seed_everything
from parl_agents.actors import start_actors
from parl_agents.training.build import AgentFactory
from parl_agents.training.planning import plan

ROLLOUT_STEPS, ROLLOUTS = 32, 12


def steps_per_second(env, copies: int, seed: int) -> float:
    """The median over the rollouts."""
    config, environment = plan("ppo", env, None, {"num_envs": copies, "rollout_steps": ROLLOUT_STEPS})
    seed_everything(seed)
    agent = AgentFactory(config, None, environment.observation_space, environment.action_space)()
    rates = []
    with start_actors(agent, None, environment, seed=seed, **config.actors.model_dump()) as actors:
        for _ in range(ROLLOUTS):
            started = time.process_time()
            rates.append(actors.next().steps / (time.process_time() - started))
    return statistics.median(rates)


if __name__ == "__main__":
    copies = int(sys.argv[1]) if sys.argv[1:] else 256
    print("| seed | single, steps/s | vectorised, steps/s | ratio |\n|---|---|---|---|")
    for seed in range(3):
        single = steps_per_second("CartPole-v1", copies, seed)
        batched = steps_per_second(gymnasium.make_vec("CartPole-v1", copies), copies, seed)
        print(f"| {seed} | {single:,.0f} | {batched:,.0f} | {batched / single:.1f} |")
