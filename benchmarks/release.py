"""This tree beside a released commit, on one machine: the weights of short seeded runs, and speeds.

python benchmarks/release.py weights
python benchmarks/release.py speed [CASE...]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import speed

ROOT = Path(__file__).absolute().parent.parent
RELEASE = "3132ea5"
SHORT = {"steps": 384, "num_envs": 4, "rollout_steps": 16, "actors": 0}
REPLAY = SHORT | {"steps": 192, "learning_starts": 128, "updates_per_step": 0.25}
SPREAD, SPEAKER = "mpe2.simple_spread_v4:parallel_env", "mpe2.simple_speaker_listener_v4:parallel_env"
ON_POLICY = ("ppo", "a2c", "a3c", "impala", "reinforce")
RUNS = {
    **{f"{name}-{env}": (name, env, SHORT) for name in ON_POLICY for env in ("CartPole-v1", "Hopper-v5")},
    **{name: (name, "Hopper-v5", REPLAY) for name in ("sac", "td3", "ddpg")},
    "dqn": ("dqn", "CartPole-v1", REPLAY),
    "dqn-prioritized": ("dqn", "Taxi", REPLAY | {"prioritized": True, "target_update_every": 3}),
    "ppo-options": ("ppo", "Pendulum-v1", SHORT | {"value_clip_range": 0.1, "recompute_advantages": True}),
    "ppo-target-kl": ("ppo", "CartPole-v1", SHORT | {"target_kl": 1e-3, "minibatch_size": 16}),
    "ppo-lagged": ("ppo", "CartPole-v1", SHORT | {"actors": 1, "overlap": True}),
    "a3c-two-rates": ("a3c", "Pendulum-v1", SHORT | {"critic_learning_rate": 3e-3}),
    **{f"{name}-pong": (name, "ALE/Pong-v5", SHORT | {"steps": 128}) for name in ("ppo", "impala")},
    "dqn-pong": ("dqn", "ALE/Pong-v5", REPLAY | {"buffer_size": 1000}),
    **{
        f"{name}-{memory}": (name, "CartPole-v1", SHORT | {"memory": memory})
        for name in ("ppo", "a2c")
        for memory in ("lstm", "gru", "transformer", "latent")
    },
    "team-shared": ("ppo", SPREAD, SHORT),
    "team-separate": ("a2c", SPREAD, SHORT | {"policies": "separate"}),
    "team-central": ("ppo", SPEAKER, SHORT | {"central_critic": True}),
    "team-attention": ("ppo", SPREAD, SHORT | {"encoder": "attention", "observe_others": True}),
    "team-fixed": ("ppo", SPREAD, SHORT | {"fixed_agents": {"agent_1": "inactive"}}),
    "team-dqn": ("dqn", SPEAKER, REPLAY),
}


def record(folder: str) -> None:
    import parl_agents as pa

    for name, (algorithm, env, settings) in RUNS.items():
        with tempfile.TemporaryDirectory() as out:
            weights = pa.train(algorithm, env, out=out, quiet=True, **settings).agent.get_weights()
        np.savez(Path(folder, name), **weights)


def compare_weights(trees: list[Path]) -> None:
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        for tree, folder in zip(trees, (old, new), strict=True):
            os.environ["PYTHONPATH"] = str(tree)
            subprocess.run([sys.executable, __file__, "record", folder], check=True)
        print("| run | largest difference of a weight |\n|---|---|")
        for name in RUNS:
            theirs, ours = (np.load(Path(folder, f"{name}.npz")) for folder in (old, new))
            print(f"| {name} | {max(np.abs(ours[key] - theirs[key]).max() for key in theirs):.1e} |")


def known(settings: dict, tree: Path) -> dict:
    """Without the settings that came after that tree. The cases give them only to switch them off."""
    then, now = ((one / "docs/settings.md").read_text() for one in (tree, ROOT))
    return {key: one for key, one in settings.items() if f"| `{key}` |" in then or f"| `{key}` |" not in now}


def compare_speed(trees: list[Path], names: list[str], rounds: int) -> None:
    """Each tree runs its own benchmarks/, in the first of our ways."""
    print("| case | the release, steps/s | this tree | ratio of medians |\n|---|---|---|---|")
    for name in names or speed.CASES:
        settings, sides = speed.CASES[name]
        side = next(one for one in sides if one.name.startswith("parl-agents"))
        speeds: list[list[float]] = [[], []]
        for _ in range(rounds):
            for tree, own in zip(trees, speeds, strict=True):
                os.environ["PYTHONPATH"] = str(tree)
                script = str(tree / "benchmarks" / side.script)
                given = known(settings | side.ways[0], tree)
                own.append(speed.measure(side._replace(script=script), given)[0])
        cells = ["; ".join(f"{one:,.0f}" for one in own) for own in speeds]
        ratio = statistics.median(speeds[1]) / statistics.median(speeds[0])
        print(f"| {name} | {cells[0]} | {cells[1]} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("weights", "speed", "record"))
    parser.add_argument("names", nargs="*", help="cases of speed.py; for record, the folder")
    parser.add_argument("--release", default=RELEASE, help="a commit")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    if arguments.what == "record":
        sys.exit(record(*arguments.names))
    with tempfile.TemporaryDirectory() as released:
        archive = subprocess.check_output(["git", "archive", arguments.release], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", released], input=archive, check=True)
        if arguments.what == "weights":
            compare_weights([Path(released), ROOT])
        else:
            compare_speed([Path(released), ROOT], arguments.names, arguments.rounds)
