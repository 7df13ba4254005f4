"""Sample Factory's side of speed.py: APPO on the CPU. It runs in the peers' environment.

Its advantages are GAE's, as version 2.1.1 crashes in its summaries with V-trace.
"""

import tempfile

import ale_py
import gymnasium
import torch
from clock import Clock, given
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model.encoder import Encoder
from sample_factory.train import make_runner
from torch import nn


def pong(*_: object, **__: object) -> gymnasium.Env:
    gymnasium.register_envs(ale_py)
    env = gymnasium.make("PongNoFrameskip-v4")
    return gymnasium.wrappers.FrameStackObservation(
        gymnasium.wrappers.AtariPreprocessing(env, screen_size=42), 4
    )


class Small(Encoder):
    def __init__(self, cfg: object, _: object) -> None:
        super().__init__(cfg)
        convolutions = nn.Conv2d(4, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
        norm = nn.LayerNorm(256, elementwise_affine=False)
        self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2592, 256), norm, nn.ReLU())

    def forward(self, obs: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.layers(obs["obs"])

    def get_out_size(self) -> int:
        return 256


class Watch(AlgoObserver):
    def __init__(self) -> None:
        self._clock, self._is_done = Clock(), False

    def on_training_step(self, runner: object, _: int) -> None:
        if not self._is_done and self._clock.is_done(sum(runner.env_steps.values())):
            self._is_done, runner.cfg.train_for_env_steps = True, 0


if __name__ == "__main__":
    s = given()
    register_env("pong", pong)
    global_model_factory().register_encoder_factory(Small)
    with tempfile.TemporaryDirectory() as scratch:
        flags = {
            "env": "pong",
            "train_dir": scratch,
            "device": "cpu",
            "num_workers": s["workers"],
            "num_envs_per_worker": s["num_envs"] // s["workers"],
            "worker_num_splits": 1,
            "rollout": s["rollout_steps"],
            "batch_size": s["rollout_steps"] * s["num_envs"],
            "num_epochs": 1,
            "use_rnn": False,
            "normalize_input": False,
            "normalize_returns": False,
            "obs_scale": 255.0,
            "decorrelate_envs_on_one_worker": False,
            "decorrelate_experience_max_seconds": 0,
        }
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        _, runner = make_runner(parse_full_cfg(parse_sf_args(arguments)[0], arguments))
        runner.register_observer(Watch())
        runner.init()
        runner.run()
