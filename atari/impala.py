"""IMPALA on an Atari game, wired by hand. An actor collects while the learner learns.

python atari/impala.py --steps 1000000
"""

import argparse
import collections
import statistics

from model import AtariModel

from parl_agents.actors import start_actors
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import IMPALA
from parl_agents.envs import Environment

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--steps", type=int, default=1_000_000)
parser.add_argument("--actors", type=int, default=1)
parser.add_argument("--cluster", help="HOST:PORT of an xparl master, on whose cluster the actors run")
parser.add_argument("--key", help="the cluster's key file, if it is not the default one")
parser.add_argument("--no-key", dest="key", action="store_const", const=False, help="the cluster has no key")
parser.add_argument("--save", help="where to write the weights at the end")
args = parser.parse_args()

env = Environment(args.env, frame_size=42, clip_rewards=True, terminal_on_life_loss=True)


def make_agent() -> PolicyAgent:
    model = AtariModel(env.action_space.n)
    algorithm = IMPALA(
        model,
        gamma=0.98,
        vtrace_lambda=0.92,
        vf_loss_coeff=4.0,
        epochs=2,
        minibatch_size=128,
        learning_rate=6e-4,
        learning_rate_schedule="linear",
        normalize_advantages=True,
        max_grad_norm=0.5,
    )
    return PolicyAgent(algorithm, env.observation_space, env.action_space, frame_normalization="mean")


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
    rollout_steps=32,
    overlap=True,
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
            print(f"{steps} steps, return {score}, entropy {metrics['entropy']:.2f}")
if args.save:
    agent.save(args.save)
