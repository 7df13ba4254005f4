"""PARL's IMPALA, A2C and ES examples side by side, each with two actors on a default cluster of its own.

    python benchmarks/parl_on_cluster.py PATH/TO/PARL/examples --minutes 10 --set ES.eval_prob=0.1

It works on copies, changed by the sed command of docs/parl.md alone, in network namespaces. It needs root.
"""

import argparse
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from namespaces import CLI, network
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

MANUAL = Path(__file__).parents[1] / "docs" / "parl.md"
RETURNS = {"IMPALA": "mean_episode_rewards", "A2C": "mean_episode_rewards", "ES": "evaluate_rewards_mean"}


def prepare(net, source, settings):
    """A host with a cluster, and the folder of the example there."""
    host = net.add_host()
    shutil.copytree(source, folder := host.home / source.name)
    sed = re.search(r"^sed -E.*?\*\.py$", MANUAL.read_text(), re.M | re.S)[0]
    subprocess.run(sed, shell=True, cwd=folder, check=True)
    [config] = folder.glob("*_config.py")
    config.write_text(f"{config.read_text()}\nconfig.update({', '.join(['actor_num=2', *settings])})\n")
    port = runpy.run_path(config)["config"]["master_address"].partition(":")[2]
    host.run(*CLI, "cluster", "start", "--port", port, "--cpus", 2)
    return host, folder


def start(host, folder):
    with (folder / "output").open("w") as output:
        return host.start(sys.executable, "train.py", cwd=folder, stdout=output, stderr=output)


def report(name, process, folder, began):
    """Progress is a logged value of the loss, or for ES of the steps, that differs from the one before."""
    print(f"{name}: {'running' if process.poll() is None else f'ended with status {process.returncode}'}")
    events = EventAccumulator(str(folder / "train_log" / "train"), {"scalars": 0})
    tags = events.Reload().Tags()["scalars"] if Path(events.path).exists() else []
    if (tag := "sample_total_steps" if name == "ES" else "total_loss") not in tags:
        print(f"  Nothing was logged. Its output ends with:\n{(folder / 'output').read_text()[-3000:]}")
        return
    values = events.Scalars(tag)
    changes = [one for index, one in enumerate(values) if not index or one.value != values[index - 1].value]
    times = [one.wall_time - began for one in changes]
    pause = max(after - before for before, after in zip([0, *times], times, strict=False))
    steps = values[-1].value if name == "ES" else values[-1].step
    print(f"  {steps:,.0f} steps, with progress logged {len(times)} times, at most {pause:.0f} s apart")
    print(f"  The last was at {times[-1]:.0f} s.")
    returns = events.Scalars(RETURNS[name]) if RETURNS[name] in tags else []
    print("  returns:", ", ".join(f"{one.value:.0f} at {one.wall_time - began:.0f} s" for one in returns))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--only", nargs="+", choices=RETURNS, default=list(RETURNS))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--set", action="append", default=[], metavar="EXAMPLE.KEY=PYTHON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, network(Path(folder)) as net:
        places = {}
        for name in arguments.only:
            settings = [one.partition(".")[2] for one in arguments.set if one.startswith(f"{name}.")]
            places[name] = prepare(net, arguments.examples / name, settings)
        processes, began = {name: start(*place) for name, place in places.items()}, time.time()
        time.sleep(60 * arguments.minutes)
        for name, (_, copy) in places.items():
            report(name, processes[name], copy, began)


if __name__ == "__main__":
    main()
