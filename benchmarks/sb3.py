"""Stable-Baselines3's side of speed.py. It runs in the peer's environment, and prints steps per second."""

import functools
import json
import sys
import time

import ale_py
import gymnasium
import hidden
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

gymnasium.register_envs(ale_py)


class Clock(BaseCallback):
    """Starts after the environments' first reset, as ours does."""

    def _on_training_start(self) -> None:
        self.started = time.perf_counter()

    def _on_step(self) -> bool:
        return True


class Encoder(BaseFeaturesExtractor):
    """The two layers that stand before our memory."""

    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, 64)
        nn = torch.nn
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)


if __name__ == "__main__":
    env_id, s, vector, threads = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3], int(sys.argv[4])
    torch.set_num_threads(threads)
    options = {
        "n_envs": s["num_envs"],
        "seed": 0,
        "vec_env_cls": SubprocVecEnv if vector == "processes" else DummyVecEnv,
    }
    algorithm = PPO
    if "memory" in s:
        network = {"features_extractor_class": Encoder, "share_features_extractor": False}
        algorithm = functools.partial(
            RecurrentPPO, policy_kwargs=network | {"lstm_hidden_size": 64, "net_arch": [64]}
        )
        policy, env = "MlpLstmPolicy", VecNormalize(make_vec_env(hidden.cartpole, **options))
    elif "encoder" in s:
        policy, env = "CnnPolicy", VecFrameStack(make_atari_env(env_id, **options), 4)
    else:
        policy, env = "MlpPolicy", VecNormalize(make_vec_env(env_id, **options))
    model = algorithm(
        policy,
        env,
        n_steps=s["rollout_steps"],
        n_epochs=s["epochs"],
        batch_size=s["minibatch_size"],
        learning_rate=s["learning_rate"],
        clip_range=s["clip_range"],
        ent_coef=s["entropy_coeff"],
        device="cpu",
    )
    model.learn(s["steps"], callback=(clock := Clock()))
    print(model.num_timesteps / (time.perf_counter() - clock.started))
    env.close()
