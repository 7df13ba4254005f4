"""A3C with its classic model on a MuJoCo task, wired by hand. The actors send gradients.

python mujoco/a3c.py --steps 1000000
"""

import argparse
import collections
import statistics

from parl_agents.actors import start_actors
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import A3C
from parl_agents.envs import Environment
from parl_agents.models import ClassicA3CModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="HalfCheetah-v5")
parser.add_argument("--steps", type=int, default=1_000_000)
parser.add_argument("--actors", type=int, default=2)
parser.add_argument("--cluster", help="HOST:PORT of an xparl master, on whose cluster the actors run")
parser.add_argument("--key", help="the cluster's key file, if it is not the default one")
parser.add_argument("--no-key", dest="key", action="store_const", const=False, help="the cluster has no key")
parser.add_argument("--save", help="where to write the weights at the end")
args = parser.parse_args()

env = Environment(args.env)


def make_agent() -> PolicyAgent:
    model = ClassicA3CModel(env.observation_space, env.action_space)
    algorithm = A3C(
        model,
        gae_lambda=0.95,
        entropy_coeff=0.005,
        learning_rate=1e-4,
        critic_learning_rate=1e-3,
        optimizer_epsilon=1e-5,
        learning_rate_schedule="linear",
        normalize_advantages=True,
        max_grad_norm=0.5,
    )
    return PolicyAgent(
        algorithm, env.observation_space, env.action_space, normalize_observations=True, scale_rewards=True
    )


agent = make_agent()
steps, scores = 0, collections.deque(maxlen=20)
with start_actors(
    agent,
    make_agent,
    env,
    actors=args.actors,
    cluster=args.cluster,
    cluster_key=args.key,
    num_envs=16,
    rollout_steps=16,
) as actors:
    while steps < args.steps:
        agent.alg.set_progress(steps / args.steps)
        actors.publish(agent.get_weights(), agent.alg.progress)
        experience = actors.next()
        metrics = agent.update(experience)

        steps += experience.steps
        scores.extend(episode.score for episode in experience.episodes)
        if steps % 10_000 < experience.steps or steps >= args.steps:
            score = f"{statistics.mean(scores):.1f}" if scores else "-"
            print(f"{steps} steps, return {score}, mean scale {metrics['mean_scale']:.2f}")
if args.save:
    agent.save(args.save)
