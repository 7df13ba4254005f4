"""SAC on a MuJoCo task, wired by hand, with a model in PARL's style.

python mujoco/sac.py --steps 100000
"""

import argparse
import collections
import statistics

import paddle
from paddle import nn

import parl_agents as pa
from parl_agents.actors import start_actors
from parl_agents.agents import ReplayAgent
from parl_agents.algorithms import SAC
from parl_agents.envs import Environment

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="HalfCheetah-v5")
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--actors", type=int, default=0)
parser.add_argument("--cluster", help="HOST:PORT of an xparl master, on whose cluster the actors run")
parser.add_argument("--key", help="the cluster's key file, if it is not the default one")
parser.add_argument("--no-key", dest="key", action="store_const", const=False, help="the cluster has no key")
parser.add_argument("--save", help="where to write the weights at the end")
args = parser.parse_args()

env = Environment(args.env)


def network(inputs: int, outputs: int) -> nn.Layer:
    return nn.Sequential(
        nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs)
    )


class Model(pa.Model):
    """Actions lie between -1 and 1. The algorithm stretches them to the task's bounds."""

    def __init__(self, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.actor = network(obs_size, 2 * action_size)
        self.critics = nn.LayerList([network(obs_size + action_size, 1) for _ in range(2)])

    def policy(self, obs: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        mean, log_scale = self.actor(obs).chunk(2, -1)
        return mean, log_scale.clip(-20.0, 2.0)

    def value(self, obs: paddle.Tensor, action: paddle.Tensor) -> list[paddle.Tensor]:
        return [critic(paddle.concat([obs, action], -1)) for critic in self.critics]

    def get_actor_params(self) -> list[paddle.Tensor]:
        return self.actor.parameters()

    def get_critic_params(self) -> list[paddle.Tensor]:
        return self.critics.parameters()


def make_agent() -> ReplayAgent:
    model = Model(env.observation_space.shape[0], env.action_space.shape[0])
    algorithm = SAC(
        model, minibatch_size=128, updates_per_step=0.5, tau=0.01, learning_starts=min(5000, args.steps // 2)
    )
    return ReplayAgent(algorithm, env.observation_space, env.action_space)


agent = make_agent()
steps, scores = 0, collections.deque(maxlen=4)
with start_actors(
    agent,
    make_agent,
    env,
    actors=args.actors,
    cluster=args.cluster,
    cluster_key=args.key,
    num_envs=4,
    rollout_steps=16,
) as actors:
    while steps < args.steps:
        actors.publish(agent.get_weights())
        experience = actors.next()
        metrics = agent.update(experience)  # Into the replay buffer, and then the updates that are due.

        steps += experience.steps
        scores.extend(episode.score for episode in experience.episodes)
        if steps % 4000 < experience.steps or steps >= args.steps:
            score = f"{statistics.mean(scores):.1f}" if scores else "-"
            print(f"{steps} steps, return {score}, {metrics['gradient_updates']} updates")
if args.save:
    agent.save(args.save)
