"""PARL's interface on this package: the speed of `learn`, and PARL's own examples.

The examples run as copies, which only the sed command of docs/guides/parl.md has changed. They run in network
namespaces, because PARL looks up the machine's address. That needs root.
"""

import itertools
import re
import runpy
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parl_agents import compat  # isort: skip (it has to come before Paddle and PARL)

import numpy as np
import paddle
import paddle.nn.functional as F
import psutil
from common import ROOT, Commands, option, print_header, print_row
from namespaces import CLI, Host, Network, on_new_network
from paddle import Tensor, nn

commands = Commands(__doc__)
OBS, ACTIONS, SECONDS = 17, 6, 0.15


class MLP(compat.Model):
    """Three stock layers, as in PARL's examples."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.l1 = nn.Linear(inputs, width)
        self.l2 = nn.Linear(width, width)
        self.l3 = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.l3(F.relu(self.l2(F.relu(self.l1(x)))))


class Control(compat.Model):
    """An actor and two critics, with the methods that PARL's TD3 and SAC call."""

    def __init__(self, gaussian: bool) -> None:
        super().__init__()
        self.gaussian, self.actor = gaussian, MLP(OBS, 256, ACTIONS * (1 + gaussian))
        self.critics = nn.LayerList([MLP(OBS + ACTIONS, 256, 1) for _ in range(2)])

    def policy(self, obs: Tensor) -> Any:
        return self.actor(obs).clip(-20, 2).chunk(2, 1) if self.gaussian else self.actor(obs).tanh()

    def value(self, obs: Tensor, action: Tensor) -> list[Tensor]:
        return [critic(paddle.concat([obs, action], 1)) for critic in self.critics]

    def Q1(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics[0](paddle.concat([obs, action], 1))

    def get_actor_params(self) -> list[Tensor]:
        return self.actor.parameters()

    def get_critic_params(self) -> list[Tensor]:
        return self.critics.parameters()


def _random_batch(obs_size: int, actions: Tensor) -> tuple[Tensor, ...]:
    size = len(actions)
    obs, next_obs = paddle.randn([size, obs_size]), paddle.randn([size, obs_size])
    return obs, actions, paddle.randn([size, 1]), next_obs, paddle.zeros([size, 1])


def _milliseconds(call: Callable[..., Any], batch: tuple[Tensor, ...]) -> tuple[float, float]:
    """Return the time of one call on the clock, and its CPU time."""
    calls, started, cpu_before = 0, time.perf_counter(), time.process_time()
    while time.process_time() - cpu_before < SECONDS:
        call(*batch)
        calls += 1
    return 1000 * (time.perf_counter() - started) / calls, 1000 * (time.process_time() - cpu_before) / calls


@commands.add(option("--rounds", "how often each side is timed; its best time counts", default=15))
def learn(rounds: int) -> None:
    """Time `learn` of parl_agents.compat and of PARL in turn, at the sizes of PARL's examples.

    Both run in one process, so PARL too has our choice of MKL's kernels and of glibc's thresholds.
    """
    import parl

    discrete = _random_batch(4, paddle.randint(0, 2, [64, 1], "int32"))
    continuous = _random_batch(OBS, paddle.uniform([256, ACTIONS]))
    cases = {
        "DQN": (lambda: MLP(4, 128, 2), (0.99, 5e-4), discrete),
        "TD3": (lambda: Control(gaussian=False), (0.99, 0.005, 3e-4, 3e-4), continuous),
        "SAC": (lambda: Control(gaussian=True), (0.99, 0.005, 0.2, 3e-4, 3e-4), continuous),
    }
    print_header("algorithm", "PARL, ms", "ours, ms", "ratio", "ratio of CPU time")
    for name, (model, arguments, batch) in cases.items():
        both = [getattr(module, name)(model(), *arguments).learn for module in (parl.algorithms, compat)]
        for call in both * 8:  # Warm up.
            call(*batch)
        theirs, ours = np.min([[_milliseconds(call, batch) for call in both] for _ in range(rounds)], 0)
        print_row(name, f"{theirs[0]:.2f}", f"{ours[0]:.2f}", *(f"{ratio:.1f}" for ratio in theirs / ours))


FOLDER = option("folder", "the folder `examples` of PARL's repository", type=Path)
# The flags of each run of an example's train.py. QuickStart and DQN run whole, and log their test returns.
EXAMPLES = {
    "QuickStart": [""],
    "DQN": [""],
    "DQN_variant": ["--env BreakoutNoFrameskip-v4 --algo DDQN --warmup_size 100 --train_total_steps 10"],
    **{name: ["--env Hopper-v4 --train_total_steps 10300"] for name in ("DDPG", "TD3", "SAC", "OAC")},
    "PPO": [
        "--env HalfCheetah-v4 --continuous_action --train_total_steps 4096",
        "--env_num 2 --train_total_steps 256",
    ],
}
# The distributed examples, each with the name under which it logs its return.
RETURNS = {"IMPALA": "mean_episode_rewards", "A2C": "mean_episode_rewards", "ES": "evaluate_rewards_mean"}


def _copy_example(source: Path, host: Host) -> Path:
    """Copy an example to a host, make the manual's changes, and return the copy."""
    if not source.is_dir():
        raise SystemExit(f"{source} does not exist. Pass the folder `examples` of PARL's repository.")
    copy = shutil.copytree(source, host.home / source.name)
    sed = re.search(r"^sed -E.*?\*\.py$", (ROOT / "docs" / "parl.md").read_text(), re.M | re.S)[0]
    subprocess.run(sed, shell=True, cwd=copy, check=True)
    return copy


@commands.add(
    FOLDER, option("--only", "the examples to run", default=list(EXAMPLES), choices=EXAMPLES, metavar="NAME")
)
@on_new_network
def examples(net: Network, folder: Path, only: list[str]) -> None:
    """Run PARL's single-machine examples, each for a short time. DQN_variant imports tqdm."""
    host = net.add_host()
    for name in only:
        copy = _copy_example(folder / name, host)
        for flags in EXAMPLES[name]:
            print(f"== {name} {flags}", flush=True)
            if status := host.start(sys.executable, "train.py", *flags.split(), cwd=copy).wait():
                raise SystemExit(f"{name} ended with status {status}.")


@commands.add(
    FOLDER,
    option("--only", "the examples to run", default=list(RETURNS), choices=RETURNS, metavar="NAME"),
    option("--minutes", "how long they run", default=10.0),
    option(
        "--set",
        "a change to a config",
        dest="changes",
        action="append",
        default=[],
        metavar="NAME.KEY=PYTHON",
    ),
)
@on_new_network
def distributed(net: Network, folder: Path, only: list[str], minutes: float, changes: list[str]) -> None:
    """Run PARL's distributed examples side by side, each with two actors on a cluster of its own."""
    hosts, copies, processes = {name: net.add_host() for name in only}, {}, {}
    for name, host in hosts.items():
        copies[name] = _copy_example(folder / name, host)
        [config] = copies[name].glob("*_config.py")
        own = [change.removeprefix(f"{name}.") for change in changes if change.startswith(f"{name}.")]
        config.write_text(f"{config.read_text()}\nconfig.update({', '.join(['actor_num=2', *own])})\n")
        port = runpy.run_path(config)["config"]["master_address"].partition(":")[2]
        host.run(*CLI, "cluster", "start", "--port", port, "--cpus", 2)
    for name, copy in copies.items():
        with (copy / "output").open("w") as log:
            processes[name] = hosts[name].start(sys.executable, "train.py", cwd=copy, stdout=log, stderr=log)
    began = time.time()
    time.sleep(60 * minutes)
    for name, copy in copies.items():
        _report(name, processes[name], copy, began)


def _report(name: str, process: psutil.Popen, folder: Path, began: float) -> None:
    """Print an example's progress, which is a change in its logged loss, or for ES in its steps."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    print(f"{name}: {'running' if process.poll() is None else f'ended with status {process.returncode}'}")
    events = EventAccumulator(str(folder / "train_log" / "train"), {"scalars": 0})
    tags = events.Reload().Tags()["scalars"] if Path(events.path).exists() else []
    tag = "sample_total_steps" if name == "ES" else "total_loss"
    if tag not in tags:
        print(f"  Nothing was logged. Its output ends with:\n{(folder / 'output').read_text()[-3000:]}")
        return
    values = events.Scalars(tag)
    changes = [one for index, one in enumerate(values) if not index or one.value != values[index - 1].value]
    times = [one.wall_time - began for one in changes]
    pause = max(after - before for before, after in itertools.pairwise([0, *times]))
    steps = values[-1].value if name == "ES" else values[-1].step
    print(f"  {steps:,.0f} steps, with progress logged {len(times)} times, at most {pause:.0f} s apart")
    print(f"  The last was at {times[-1]:.0f} s.")
    returns = events.Scalars(RETURNS[name]) if RETURNS[name] in tags else []
    print("  returns:", ", ".join(f"{one.value:.0f} at {one.wall_time - began:.0f} s" for one in returns))


if __name__ == "__main__":
    commands.run()
