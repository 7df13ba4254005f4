"""The memory of a process whose replay buffer holds a million Atari steps of 84x84 frames."""

import psutil

from parl_agents.actors import start_actors
from parl_agents.agents import ReplayAgent
from parl_agents.algorithms import DQN
from parl_agents.envs import Environment
from parl_agents.models import QModel

STEPS = 1_000_000

if __name__ == "__main__":
    env = Environment("PongNoFrameskip-v4")
    spaces = env.observation_space, env.action_space
    algorithm = DQN(QModel(*spaces), buffer_size=STEPS, learning_starts=STEPS, prioritized=True)
    agent = ReplayAgent(algorithm, *spaces, frame_stack=4)
    with start_actors(agent, lambda: agent, env, num_envs=2, rollout_steps=500) as actors:
        experience = actors.next()
    for _ in range(STEPS // experience.steps):  # The same steps again and again, which take the same room.
        agent.update(experience)
    print(f"{algorithm.steps:,} steps, {psutil.Process().memory_info().rss / 1e9:.2f} GB")
