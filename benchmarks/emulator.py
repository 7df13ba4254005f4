"""The bare emulator in speed.py: ALE's vector environment under random actions, with no learner."""

import itertools

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from clock import Clock, given

if __name__ == "__main__":
    s, clock = given(), Clock()
    count, size = s["num_envs"], s["frame_size"]
    env = AtariVectorEnv("pong", count, num_threads=2, img_height=size, img_width=size)
    env.reset(seed=0)
    for steps in itertools.count(count, count):
        env.step(np.random.randint(6, size=count))
        if clock.is_done(steps):
            break
