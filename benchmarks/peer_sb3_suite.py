"""Stable-Baselines3's PPO with its defaults, as `suite.py` calls it: with a task, a seed and CPU seconds."""

import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from suite_tasks import TASKS, Anonymous

task, seed, seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
torch.set_num_threads(1)
end = time.process_time() + seconds
model = PPO("MlpPolicy", Anonymous(task), seed=seed, device="cpu")
model.learn(10**9, callback=lambda *_: time.process_time() < end)
print(model.num_timesteps, evaluate_policy(model, Monitor(Anonymous(task)), TASKS[task].episodes)[0])
