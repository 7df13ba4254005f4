"""d3rlpy's IQL, as `offline.py peer` calls it: with an .npz file, an environment, updates and a seed."""

import sys
import time

import d3rlpy
import gymnasium
import numpy as np

path, name, updates, seed = *sys.argv[1:3], *map(int, sys.argv[3:])
d3rlpy.seed(seed)
data = dict(np.load(path))
jumps = np.append((data["next_observations"][:-1] != data["observations"][1:]).any(1), True)
timeouts = jumps & (data["terminals"] == 0)
dataset = d3rlpy.dataset.MDPDataset(
    data["observations"], data["actions"], data["rewards"], data["terminals"], timeouts
)
scaler = d3rlpy.preprocessing.StandardObservationScaler()
config = d3rlpy.algos.IQLConfig(
    batch_size=256, expectile=0.7, weight_temp=3.0, max_weight=100.0, observation_scaler=scaler
)
iql, logs = config.create(device="cpu:0"), d3rlpy.logging.NoopAdapterFactory()
iql.fit(dataset, 1, 1, logger_adapter=logs, show_progress=False)
start, cpu = time.perf_counter(), time.process_time()
iql.fit(dataset, updates, updates, logger_adapter=logs, show_progress=False)
seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
score = d3rlpy.metrics.evaluate_qlearning_with_environment(iql, gymnasium.make(name), n_trials=10)
print(f"d3rlpy {seed}: return {score:.0f}, {updates / seconds:.0f} updates a second, {cpu:.0f} s of CPU time")
