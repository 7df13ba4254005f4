"""What `--help` says about each command: a summary, a description and examples."""

from __future__ import annotations

import textwrap
from typing import Any, NamedTuple


class Help(NamedTuple):
    """The help of one command. `summary` is its line in the list of commands."""

    summary: str
    description: str
    examples: str

    def keywords(self) -> dict[str, Any]:
        """Return the `description` and the `epilog` of the command's parser."""
        examples = textwrap.indent(textwrap.dedent(self.examples).strip(), "  ")
        description = textwrap.fill(self.description, 78, break_on_hyphens=False)
        return {"description": description, "epilog": f"examples:\n{examples}"}


PROGRAM = Help(
    "",
    "Train, evaluate and compare deep reinforcement learning agents on PaddlePaddle. For the flags and "
    "examples of one command, run `parl-agents COMMAND --help`. The exit status is 0 on success, 1 if a run "
    "fails, and 2 for bad input.",
    """
    parl-agents train ppo CartPole-v1 --out runs/cartpole
    parl-agents eval runs/cartpole
    """,
)

COMMANDS = {
    "train": Help(
        "train an agent",
        "Train an agent with the algorithm ALGO in the environment ENV, and write its settings, metrics and "
        "checkpoints to a run folder. Default settings come from the algorithm's recipe for that kind of "
        "environment. --config overrides them, --set overrides --config, and the other flags override --set. "
        "Ctrl-C saves the run, and `resume` continues it.",
        """
        parl-agents train ppo CartPole-v1 --out runs/cartpole
        parl-agents train sac Hopper-v5 --steps 500k --set learning_rate=1e-3
        parl-agents train impala ALE/Breakout-v5 --preset paper
        parl-agents train bc --dataset logs.npz
        """,
    ),
    "resume": Help(
        "continue a run from its latest checkpoint",
        "Continue the run in DIR from its latest checkpoint. It keeps its settings, except those that you "
        "give here. To train a finished run for longer, give a larger total as --steps.",
        """
        parl-agents resume runs/cartpole
        parl-agents resume runs/cartpole --steps 200k
        """,
    ),
    "eval": Help(
        "evaluate a policy",
        "Play whole episodes with a trained agent, a function of your own or random actions, and print the "
        "mean return.",
        """
        parl-agents eval runs/cartpole --best --episodes 100
        parl-agents eval random CartPole-v1
        """,
    ),
    "compare": Help(
        "evaluate several policies on the same episodes",
        "Play several policies on episodes with the same seeds, and print each one's mean return and the "
        "differences between them, with confidence intervals.",
        """
        parl-agents compare runs/ppo runs/a2c
        parl-agents compare ours=runs/ppo rule=rules:lean random --out compare.png
        """,
    ),
    "estimate": Help(
        "estimate a policy's value from a dataset, without a simulator",
        "Estimate the discounted return of a policy from logged episodes (off-policy evaluation), and report "
        "how far the data support that estimate.",
        """
        parl-agents estimate runs/plant --best
        parl-agents estimate rules:thermostat plant.csv --config plant.yaml
        """,
    ),
    "video": Help(
        "record a video of a trained agent",
        "Record the agent of a run as an MP4 or GIF file. No display is needed, but the environment must "
        'support render_mode="rgb_array". This command needs the `video` extra.',
        "parl-agents video runs/cartpole --out cartpole.gif",
    ),
    "export": Help(
        "export a policy as an ONNX or Paddle inference model",
        "Export the policy of a run, with its normalisers, as a model that runs without this library. ONNX "
        "needs the `export` extra.",
        "parl-agents export runs/cartpole --best --out policy.onnx",
    ),
    "record": Help(
        "record a dataset for offline learning",
        "Play with a trained agent, a function of your own or random actions, and write the steps as a "
        "Minari dataset, which `train --dataset` reads. This command needs the `datasets` extra.",
        """
        parl-agents record runs/cartpole --steps 10k --out expert
        parl-agents record random Pendulum-v1 --steps 20k --out swings
        """,
    ),
    "plot": Help(
        "plot learning curves",
        "Plot the learning curves of finished or running runs. Runs that differ only in their seed form one "
        "curve, with a 95% confidence band. This command needs the `plot` extra.",
        """
        parl-agents plot runs/ppo runs/a2c --out returns.png
        parl-agents plot runs/cartpole --health --out health.png
        """,
    ),
    "tune": Help(
        "search for good hyperparameters",
        "Search for good settings with Optuna, and write the best ones to DIR/best.yaml. Each trial trains "
        "an agent and is scored by a greedy evaluation. Settings from --set and --config stay fixed. Run the "
        "same command again to continue a search. This command needs the `tune` extra.",
        """
        parl-agents tune ppo Pendulum-v1 --steps 50k --out search
        parl-agents train --config search/best.yaml
        """,
    ),
    "study": Help(
        "train a grid of algorithms, environments and seeds",
        "Train one run for each combination of the algorithms, environments, variants and seeds that FILE "
        "lists. Run the same command again to continue an unfinished study, and use `report` to compare its "
        "runs.",
        """
        echo '{algorithms: [ppo, dqn], envs: [CartPole-v1], seeds: [0, 1]}' > s.yaml
        parl-agents study s.yaml --out runs/study
        """,
    ),
    "report": Help(
        "compare runs across tasks and seeds, in tables and figures",
        "Compare methods across tasks and seeds. It writes scores, learning curves, interquartile means and "
        "performance profiles, with report.md as the place to start. Atari scores are human-normalised. This "
        "command needs the `plot` extra.",
        "parl-agents report runs/study --out runs/study/report",
    ),
    "recipes": Help(
        "list the algorithms, or show their default settings",
        "A recipe holds an algorithm's default settings, in sections for different kinds of environment. "
        "Without arguments, this command lists the algorithms and their sections. With ALGO, it prints that "
        "recipe. With ALGO and ENV, it prints every setting that `train` would use.",
        """
        parl-agents recipes
        parl-agents recipes ppo Hopper-v5
        """,
    ),
    "doctor": Help(
        "check the installation, or an environment",
        "Check that Paddle and each optional extra work, and print the remedy for those that do not. With "
        "ENV, also take random steps in that environment, under the checks that training applies.",
        """
        parl-agents doctor
        parl-agents doctor my_envs:make_env
        """,
    ),
    "cluster": Help(
        "start, join, inspect or stop a cluster",
        "Manage an xparl cluster, which lends the CPUs of several hosts to `train`, `tune` and `study`. "
        "Start the master on one host, and join it from the others. This command needs the `cluster` extra "
        "and PARL.",
        """
        parl-agents cluster start --cpus 0       # on the learner's host
        parl-agents cluster join 10.77.0.1:8010  # on each other host
        parl-agents train impala ALE/Pong-v5 --cluster 10.77.0.1:8010 --actors 16
        """,
    ),
}

CLUSTER_ACTIONS = {
    "start": Help(
        "start a master and a worker on this host",
        "Start the cluster's master and a worker on this host. It creates the default key file if there is "
        "none, and prints the commands that let other hosts join. Anyone with the key can run code on them.",
        "parl-agents cluster start --cpus 0",
    ),
    "join": Help(
        "start a worker on this host",
        "Start a worker that offers this host's CPUs to the cluster. It needs a copy of the master's key "
        "file. If it loses the master, it joins again when the master is back.",
        "parl-agents cluster join 10.77.0.1:8010 --cpus 8",
    ),
    "status": Help(
        "list the workers and their CPUs",
        "List the cluster's workers, with their used and free CPUs.",
        "parl-agents cluster status 10.77.0.1:8010",
    ),
    "stop": Help(
        "stop the master and the workers on this host",
        "Stop the processes that `cluster start` and `cluster join` started on this host, and no others.",
        "parl-agents cluster stop",
    ),
}
