"""SBX's side of speed.py: Stable-Baselines3's loop around JAX. It runs in the peers' environment."""

from clock import Clock, given
from peer_sb3 import Watch, make_env, make_model
from sbx import PPO, SAC

if __name__ == "__main__":
    settings = given()
    env = make_env(settings)
    model = make_model(settings, env, {"ppo": PPO, "sac": SAC}[settings["algorithm"]])
    model.learn(10**9, callback=Watch(Clock(settings.get("learning_starts", 0))))
    env.close()
