"""Stable-Baselines3's side of speed.py. It runs in the peers' environment."""

import ale_py
import gymnasium
import hidden
import torch
from clock import Clock, given
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

gymnasium.register_envs(ale_py)


class Watch(BaseCallback):
    """A rollout starts when an update has ended."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock, self._is_done = clock, False

    def _on_rollout_start(self) -> None:
        self._is_done = self._clock.is_done(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return not self._is_done


class Encoder(BaseFeaturesExtractor):
    """The two layers that stand before our memory."""

    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, 64)
        nn = torch.nn
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)


def make_env(s: dict) -> VecEnv:
    vector = SubprocVecEnv if s["processes"] else DummyVecEnv
    options = {"n_envs": s["num_envs"], "seed": 0, "vec_env_cls": vector}
    if "encoder" in s:
        return VecFrameStack(make_atari_env(s["env"], **options), 4)
    env = make_vec_env(hidden.cartpole if "memory" in s else s["env"], **options)
    return VecNormalize(env) if s["normalize_observations"] else env


def make_model(s: dict, env: VecEnv, kind: type) -> BaseAlgorithm:
    policy = "CnnPolicy" if "encoder" in s else "MlpPolicy"
    options = {"learning_rate": s["learning_rate"], "gamma": s["gamma"], "device": "cpu"}
    if s["algorithm"] == "sac":
        updates = round(s["updates_per_step"] * s["num_envs"] * s["rollout_steps"])
        options |= {"train_freq": s["rollout_steps"], "gradient_steps": updates, "tau": s["tau"]}
        return kind(
            policy, env, batch_size=s["minibatch_size"], learning_starts=s["learning_starts"], **options
        )
    options |= {"n_steps": s["rollout_steps"], "ent_coef": s["entropy_coeff"], "gae_lambda": s["gae_lambda"]}
    if s["algorithm"] == "a2c":
        return kind(policy, env, **options)
    options |= {"n_epochs": s["epochs"], "batch_size": s["minibatch_size"], "clip_range": s["clip_range"]}
    if "memory" not in s:
        return kind(policy, env, **options)
    network = {"features_extractor_class": Encoder, "share_features_extractor": False}
    network |= {"lstm_hidden_size": 64, "net_arch": [64]}
    return RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=network, **options)


if __name__ == "__main__":
    settings = given()
    torch.set_num_threads(settings["threads"])
    env = make_env(settings)
    kind = {"a2c": A2C, "ppo": PPO, "sac": SAC}[settings["algorithm"]]
    make_model(settings, env, kind).learn(10**9, callback=Watch(Clock(settings.get("learning_starts", 0))))
    env.close()
