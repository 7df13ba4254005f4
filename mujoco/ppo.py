"""PPO on a MuJoCo task, wired by hand, with two plain Paddle layers as actor and critic.

python mujoco/ppo.py --steps 1000000
"""

import argparse
import collections
import statistics

from paddle import nn

from parl_agents.actors import start_actors
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import PPO
from parl_agents.envs import Environment
from parl_agents.models import ActorCritic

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


def network(outputs: int, gain: float) -> nn.Layer:
    """As an actor, this gives a Gaussian's mean. The agent adds a learned scale."""
    hidden = nn.initializer.Orthogonal(2**0.5)
    return nn.Sequential(
        nn.Linear(env.observation_space.shape[0], 64, weight_attr=hidden),
        nn.Tanh(),
        nn.Linear(64, 64, weight_attr=hidden),
        nn.Tanh(),
        nn.Linear(64, outputs, weight_attr=nn.initializer.Orthogonal(gain)),
    )


def make_agent() -> PolicyAgent:
    model = ActorCritic(network(env.action_space.shape[0], gain=0.01), network(1, gain=1.0))
    algorithm = PPO(
        model,
        epochs=10,
        minibatch_size=256,
        entropy_coeff=0.0,
        learning_rate=6e-4,
        learning_rate_schedule="linear",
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
    num_envs=32,
    rollout_steps=64,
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
