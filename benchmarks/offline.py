"""Learning from stored data. Each command makes the data that it needs under --folder, and keeps them.

python benchmarks/offline.py cloning    # BC on 100k steps of a good Hopper policy
python benchmarks/offline.py replay     # BC, IQL and CQL on the buffer of a half-trained SAC on Hopper
python benchmarks/offline.py peer       # IQL against d3rlpy's, which --peer-python has installed
python benchmarks/offline.py lander     # PPO on LunarLander, from nothing and from a cloned policy
python benchmarks/offline.py opening    # time and memory for a million transitions, and ten million
"""

import argparse
import json
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np

import parl_agents as pa

HOPPER, LANDER = "Hopper-v5", "LunarLander-v3"
HALF_SCORE = 1500
"""About half of what SAC reaches on Hopper."""
TEACHER = {"num_envs": 16, "rollout_steps": 256, "gamma": 0.993, "gae_lambda": 0.97, "entropy_coeff": 0.003}
"""With PPO's general recipe, some seeds settle on a gait that ends in a fall."""
PEER = {
    "hidden_sizes": [256, 256],
    "minibatch_size": 256,
    "learning_rate": 3e-4,
    "tau": 0.005,
    "expectile": 0.7,
}
PEER |= {"beta": 3.0, "max_weight": 100.0, "normalize_advantages": False, "scale_rewards": False}
PEER |= {"learning_rate_schedule": "constant", "unit_invariant": False, "precision": "float32"}


def train(a, name, algorithm, env, **settings):
    """The run's folder, which is made unless it is there."""
    if not (out := a.folder / name).joinpath("summary.json").exists():
        pa.train(algorithm, env, out=out, quiet=True, actors=0, **settings)
    return out


def score(a, algorithm, data, label, **settings):
    for seed in a.seeds:
        own = {"eval_every": None, "seed": seed} | ({"steps": a.updates} if a.updates else {}) | settings
        cpu, run = (
            time.process_time(),
            train(a, f"{label}-{algorithm}-{seed}", algorithm, HOPPER, dataset=data, **own),
        )
        cpu, summary = time.process_time() - cpu, json.loads((run / "summary.json").read_text())
        print(
            f"{algorithm} {seed}: return {pa.evaluate(run).mean_return:.0f}, {summary['steps']} updates, "
            f"{summary['steps_per_second']:.0f} a second, {cpu:.0f} s of CPU time",
            flush=True,
        )


def cloning(a):
    teacher = a.teacher or train(a, "teacher", "ppo", HOPPER, seed=100, **TEACHER)
    if not (data := a.folder / "good").exists():
        pa.record(teacher, steps=100_000, out=data)
    print(f"the teacher: return {pa.evaluate(teacher).mean_return:.0f}")
    score(a, "bc", data, "good")


def replay_data(a):
    """All steps that SAC took until its training episodes reached `HALF_SCORE`, with D4RL's keys."""
    if (path := a.folder / "replay.npz").exists():
        return path
    import gymnasium

    steps = []

    class Kept(gymnasium.Wrapper):
        def reset(self, **keywords):
            self.obs, info = self.env.reset(**keywords)
            return self.obs, info

        def step(self, action):
            result = following, reward, terminated, truncated, _ = self.env.step(action)
            steps.append((id(self), self.obs, np.array(action), reward, terminated, truncated, following))
            self.obs = following
            return result

    settings = {"seed": 100, "until_return": a.half_score, "save_buffer": False}
    run = train(a, "half", "sac", lambda: Kept(gymnasium.make(HOPPER)), **settings)
    keys = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
    columns = list(zip(*sorted(steps, key=lambda step: step[0]), strict=True))[1:]
    np.savez(path, **{key: np.array(column, np.float32) for key, column in zip(keys, columns, strict=True)})
    print(f"SAC: {(run / 'summary.json').read_text()}")
    return path


def replay(a):
    for algorithm in a.algorithms:
        score(a, algorithm, replay_data(a), "replay")


def peer(a):
    a.updates = a.updates or 100_000
    score(a, "iql", replay_data(a), "peer", **PEER)
    for seed in a.seeds:
        script = Path(__file__).with_name("peer_d3rlpy.py")
        subprocess.run([a.peer_python, script, replay_data(a), HOPPER, str(a.updates), str(seed)], check=True)


def lander(a):
    """The demonstrations are 3,000 steps of Gymnasium's own heuristic, with a fifth of the actions random."""
    import gymnasium
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env, random = gymnasium.make(LANDER), np.random.default_rng(0)

    def pilot(obs):
        return random.integers(4) if random.random() < 0.2 else heuristic(env, obs)

    if not (data := a.folder / "pilot").exists():
        pa.record(pilot, LANDER, steps=3000, out=data)
    for seed in a.seeds:
        cloned = train(
            a, f"pilot-bc-{seed}", "bc", LANDER, dataset=data, steps=1000, eval_every=None, seed=seed
        )
        for name, start in {"cloned": cloned, "new": None}.items():
            limits = {"steps": 1_000_000, "until_return": 200}
            run = train(a, f"{name}-ppo-{seed}", "ppo", LANDER, init_from=start, seed=seed, **limits)
            summary = json.loads((run / "summary.json").read_text())
            print(f"{name}, seed {seed}: {summary['status']} at {summary['steps']} steps", flush=True)


def opening(a):
    """Of Hopper's sizes, without next_observations. The peak is of all that NumPy and Python allocate."""
    import h5py

    from parl_agents.training.from_data import planned

    for rows in (1_000_000, 10_000_000):
        random = np.random.default_rng(0)
        shapes = {"observations": (rows, 11), "actions": (rows, 3), "rewards": (rows,)}
        arrays = {key: random.random(shape, np.float32) for key, shape in shapes.items()}
        arrays |= {"terminals": np.arange(rows) % 1000 == 300, "timeouts": np.arange(rows) % 1000 == 999}
        size = sum(array.nbytes for array in arrays.values())
        np.savez(a.folder / "large.npz", **arrays)
        with h5py.File(a.folder / "large.h5", "w") as file:
            file.update(arrays)
        del arrays
        for path in (a.folder / "large.npz", a.folder / "large.h5"):
            planned("iql", HOPPER, None, {"dataset": path}) if rows < 2e6 else None  # The imports.
            cpu = time.process_time()
            tracemalloc.start()
            planned("iql", HOPPER, None, {"dataset": path, "held_out": 0.1})
            peak, cpu = tracemalloc.get_traced_memory()[1], time.process_time() - cpu
            tracemalloc.stop()
            print(
                f"{rows:>10,} rows, {path.suffix}: {cpu:.2f} s of CPU time, {peak / size:.2f} times the data"
            )
            path.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["cloning", "replay", "peer", "lander", "opening"])
    parser.add_argument("--folder", type=Path, default=Path("runs/offline"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--updates", type=int, help="default: the recipe's")
    parser.add_argument("--algorithms", nargs="+", default=["bc", "iql", "cql"])
    parser.add_argument("--teacher", help="a run on Hopper-v5 (default: PPO is trained)")
    parser.add_argument("--half-score", type=float, default=HALF_SCORE)
    parser.add_argument("--peer-python", default=sys.executable)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    globals()[arguments.command](arguments)


if __name__ == "__main__":
    main()
