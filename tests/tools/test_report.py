"""Reports on runs whose logs are written here, so that the right numbers are known."""

import csv
import json
import shutil
import sys

import gymnasium
import pytest

from parl_agents.cli import main
from parl_agents.config import config_file
from parl_agents.tools import atari_scores, figures, report_figures
from parl_agents.tools.methods import Member, name_methods


@pytest.fixture
def write(tmp_path):
    def write(name, algorithm, env, returns, seed=0, status="finished", metrics=(), **settings):
        """Write a run with an episode every 10 steps. With several tasks, `returns` has pairs."""
        (folder := tmp_path / "runs" / name).mkdir(parents=True)
        steps = 10 * max(len(returns), len(metrics))
        config = {"algorithm": algorithm, "env": env, "seed": seed, "steps": steps} | settings
        (folder / "config.yaml").write_text(config_file.dumps(config))
        lines = ["steps,seconds,return,length" + ",task" * ("," in env)]
        for i, one in enumerate(returns, 1):
            lines.append(f'{10 * i},{i},{one[1]},10,"{one[0]}"' if "," in env else f"{10 * i},{i},{one},10")
        (folder / "episodes.csv").write_text("\n".join([*lines, ""]))
        lines = [json.dumps({"steps": 10 * i, "seconds": i} | one) for i, one in enumerate(metrics, 1)]
        (folder / "metrics.jsonl").write_text("\n".join([*lines, ""]))
        if status:
            (folder / "summary.json").write_text(json.dumps({"status": status, "steps": steps}))
        return folder

    return write


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Run the command, by default without the figures, which take most of its time."""

    def report(*flags, draws=False):
        for name in () if draws else ("curves", "aggregates", "improvement", "profiles"):
            monkeypatch.setattr(report_figures, f"draw_{name}", lambda *_: None)
        assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "out"), *map(str, flags)]) == 0
        return (tmp_path / "out" / "report.md").read_text()

    return report


@pytest.fixture
def table(tmp_path):
    def table(name, *columns):
        with (tmp_path / "out" / f"{name}.csv").open() as file:
            rows = [[row[key] for key in columns] for row in csv.DictReader(file)]
        return [
            tuple(
                round(float(one), 6) if one[-1:].isdigit() and one[0] in "-0123456789" else one for one in row
            )
            for row in rows
        ]

    return table


def test_every_id_of_the_57_games_is_known_and_no_other():
    games = {}
    for name, spec in gymnasium.registry.items():
        if "game" in spec.kwargs and "ale_py" in str(spec.entry_point):
            expected = atari_scores.RANDOM_AND_HUMAN.get(spec.kwargs["game"].replace("_", ""))
            spellings = name, f"ale_py:{name}", name.removeprefix("ALE/"), name.rpartition("-")[0]
            assert {atari_scores.random_and_human(one) for one in spellings} == {expected}
            games |= {spec.kwargs["game"]: expected} if expected else {}
    assert len(games) == 57 and atari_scores.random_and_human("PongDeterministic-v4") == (-20.7, 14.6)
    assert not any(map(atari_scores.random_and_human, ["MinAtar/Breakout-v0", "mine:Pong", "Breakout-v1"]))


def test_each_scale_is_aggregated_apart(write, report, table, tmp_path):
    for algorithm, pong, value, cart in [("ppo", "ALE/Pong-v5", 14.6, 30), ("dqn", "Pong-v5", -20.7, 10)]:
        for seed in (0, 1):
            write(f"{algorithm}/pong/{seed}", algorithm, pong, [0] * 5 + [value] * 20, seed)
            write(f"{algorithm}/cart/{seed}", algorithm, "CartPole-v1", [cart + 20 * seed], seed)
    report()
    iqm = {row[:3] for row in table("aggregates", "method", "scale", "value", "statistic") if row[3] == "IQM"}
    assert iqm == {
        ("ppo", "human", 1),
        ("dqn", "human", 0),
        ("ppo", "min-max", 0.75),
        ("dqn", "min-max", 0.25),
    }
    assert table("improvement", "x", "y", "tasks", "probability") == [("dqn", "ppo", 2, 0.0625)]
    (tmp_path / "ends.yaml").write_text("CartPole-v1: [0, 200]")
    report("--baselines", tmp_path / "ends.yaml", "--episodes", 25)
    assert ("ppo", "baseline", 0.2) in table("normalized", "method", "scale", "mean")
    assert ("ppo", 11.68) in table("scores", "method", "mean")


def test_runs_are_compared_at_one_budget_and_whatever_is_left_out_is_named(write, report, table):
    write("long", "ppo", "A", [1] * 20 + [100] * 20)
    write("short", "dqn", "A", [2] * 20)
    write("begun", "dqn", "A", [50] * 3, seed=1, status=None, steps=200)
    write("elsewhere", "dqn", "B", [1, 3], status=None, steps=200)
    write("farther", "dqn", "B", [3, 5, 70], seed=1, status="failed", steps=200)
    shutil.copytree(
        short := write("empty", "dqn", "A", [], seed=2, steps=200).with_name("short"), f"{short}2"
    )
    (write("damaged", "dqn", "A", [1], seed=3) / "episodes.csv").write_text("steps,seconds,return\n1,2\n")
    page = report()
    assert set(table("scores", "method", "task", "steps", "runs", "mean")) == {
        ("ppo", "A", 200, 1, 1),
        ("dqn", "A", 200, 1, 2),
        ("dqn", "B", 20, 2, 3),
    }
    for note in (
        "their end: ppo on A at 200",
        "30 of 200 steps",
        "B at 20 steps",
        "a method lacks: B",
        "a copy of",
    ):
        assert note in page
    assert "empty (no episode" in page and "Cannot read line 2" in page and "No score: ppo on B" in page
    report("--steps", 30)
    assert ("dqn", "A", 2, 26) in table("scores", "method", "task", "runs", "mean")


def test_offline_runs_have_their_own_metric_and_budget(write, report, table):
    write("online", "sac", "A", [1] * 30 + [9] * 20)
    write("offline", "iql", "A", [], metrics=[{"eval_return": 2}, {"eval_return": 4}])
    for seed in (0, 1):
        write(f"blind{seed}", "bc", "none", [], seed, metrics=[{"held_out_loss": 7}], dataset="/data/log.npz")
    assert "by eval_return and return" in report()
    assert set(table("scores", "method", "task", "metric", "steps", "mean")) == {
        ("sac", "A", "return", 500, 9),
        ("iql", "A", "eval_return", 20, 4),
        ("bc", "log.npz", "held_out_loss", 10, 7),
    }
    assert set(table("aggregates", "method")) == {("sac",), ("iql",)}


@pytest.mark.slow
def test_a_run_on_several_tasks_has_a_score_and_a_plot_for_each(write, report, table, tmp_path, capsys):
    run = write("both", "impala", "A,B", [("A", 1), ("B", 100), ("A", 3), ("B", 300)])
    write("one", "impala", "A", [5] * 4)
    report()
    both = "impala multi-task"
    assert table("scores", "method", "task", "mean") == [(both, "A", 2), ("impala", "A", 5), (both, "B", 200)]
    capsys.readouterr()
    assert main(["plot", str(run), "--out", str(tmp_path / "a.svg")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "return on B" in lines[2] and [lines[i].split()[-2] for i in (1, 3)] == ["2.0", "200.0"]


def test_a_long_name_gets_a_number_and_a_preset_names_its_settings(write, report, table):
    many = {"learning_rate": 0.123456789, "entropy_coeff": 0.123456789, "hidden_sizes": [123, 456]}
    write("a", "ppo", "A", [1], **many)
    write("b", "ppo", "A", [2])
    write("c", "ppo", "A", [3], preset="paper", epochs=3)
    assert "stands for ppo " in report() and {("ppo #1",), ("ppo paper",)} < set(table("scores", "method"))


def test_a_method_is_named_by_the_settings_that_differ_within_a_task():
    runs = [("A", 1, 4), ("A", 9, 4), ("B", 2, 8), ("B", 9, 8), ("C", 3, 16)]
    members = [Member("ppo", task, {"rate": rate, "epochs": epochs}) for task, rate, epochs in runs]
    assert name_methods(members) == ["ppo", "ppo rate=9", "ppo", "ppo rate=9", "ppo"]
    secrets = [Member("ppo", "A", {"env_kwargs": {"key": key}}) for key in ("hunter2", "hunter3")]
    assert name_methods(secrets) == ["ppo env_kwargs=#1", "ppo env_kwargs=#2"]


@pytest.mark.slow
def test_every_file_is_written_and_names_stay_text(write, report, table, tmp_path, monkeypatch):
    odd, drawn, figure = r"=a|b $\x^$ <i>&50%_", [], figures.figure
    for seed in (0, 1):
        write(f"a{seed}", "_theirs:Algo", odd, [seed, 2], seed)
        write(f"b{seed}", "ppo", odd, [seed, 3], seed)
    monkeypatch.setattr(
        report_figures,
        "figure",
        lambda paths, *rest: (
            drawn.append(paths[0].stem) or figure([*paths, paths[0].with_suffix(".svg")], *rest)
        ),
    )
    report(draws=True)
    out = tmp_path / "out"
    assert "_theirs" not in sys.modules and len(drawn) == 4
    for name in drawn:
        assert (out / f"{name}.png").read_bytes()[:4] == b"\x89PNG" and (out / f"{name}.pdf").read_bytes()[
            :4
        ] == b"%PDF"
        assert "_theirs:Algo" in (out / f"{name}.svg").read_text().replace("<!--", "")
    assert r"=a|b $\x^$ &lt;i&gt;&amp;50%_" in (out / "curves.svg").read_text()
    assert table("scores", "task")[0] == (f"'{odd}",)
    assert r"| =a\|b \$\\x^\$ &lt;i&gt;&amp;50%\_ |" in (out / "scores.md").read_text()
    latex = (
        r"=a\textbar{}b \$\textbackslash{}x\textasciicircum{}\$ \textless{}i\textgreater{}\&50\%\_ & return"
    )
    assert latex in (out / "scores.tex").read_text()
    for name in ("a0", "a1", "b1"):
        shutil.rmtree(tmp_path / "runs" / name)
    assert "one run, and no baselines" in report() and not (out / "improvement.png").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--y eval_return", "only if eval_every is set"),
        ("--y retrun", "Did you mean 'return'"),
        ("--steps 1M", "10 of 1,000,000 steps"),
        ("--out runs/a/checkpoints/x", "belongs to the run"),
        ("--out mine", "not written by this command"),
        ("--baselines mine/report.md", "expected [LOW, HIGH]"),
    ],
)
def test_bad_input_writes_nothing(write, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    write("a", "ppo", "A", [1])
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "report.md").write_text("A: 3")
    before = set(tmp_path.rglob("*"))
    assert main(["report", "runs", "--out", "out", *flags.split()]) == 2
    assert message in capsys.readouterr().err and set(tmp_path.rglob("*")) == before


def test_a_score_over_fewer_episodes_than_were_asked_for_says_so(write, report):
    write("a", "ppo", "CartPole-v1", [1, 2, 3, 4])
    assert "fewer than" not in report("--episodes", 4)
    assert "has 4 on CartPole-v1" in report("--episodes", 5)
    assert "has 2 on CartPole-v1" in report("--episodes", 4, "--steps", 25)
