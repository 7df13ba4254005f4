"""Video, plot, tune, doctor, evaluation during training, and callbacks."""

import json
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from namespaces import why_impossible
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Counter, same_weights, start_cli

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.config import config_file
from parl_agents.tools import plot

TINY = {"steps": 12, "num_envs": 2, "rollout_steps": 6}
FLAGS = ["--set", "num_envs=2", "--set", "rollout_steps=6"]


def cli(*arguments):
    return main(list(map(str, arguments)))


def texts(svg):
    return [element.text for element in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.parametrize(
    ("env", "settings", "size", "frames"),
    [
        ("PongNoFrameskip-v4", {"frame_normalization": "scale"}, (210, 160), 6),
        ("Pendulum-v1", {}, (500, 500), 12),
        ("mpe2.simple_speaker_listener_v4:parallel_env", {}, (700, 700), 4),
    ],
)
def test_a_video_is_in_colour_and_moves(train, env, settings, size, frames):
    run = train("a2c", env, **TINY | settings)
    for name in ("a.mp4", "a.gif"):
        assert cli("video", run.dir, "--out", run.dir / name, "--seconds", 0.4, "--stochastic") == 0
    with av.open(run.dir / "a.mp4") as container:
        images = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()], int)
    assert images.shape == (frames, *size, 3)
    assert np.ptp(images[-1], axis=-1).max() > 50 and np.abs(images[0] - images[-1]).max() > 50
    with Image.open(run.dir / "a.gif") as gif:
        assert gif.size == size[::-1] and gif.n_frames > 1


def test_an_off_policy_run_is_filmed_plotted_and_tuned(train, tmp_path):
    run = train("dqn", "CartPole-v1", steps=256, learning_starts=100, eval_every=128, eval_episodes=1).dir
    assert (
        cli("video", run, "--out", run / "play.gif")
        == 0
        == cli("plot", run, "--health", "--out", run / "h.svg")
    )
    assert (run / "play.gif").stat().st_size > 1000 and "grad norm" in texts(run / "h.svg")
    search = ["tune", "td3", "toys:Target", "--steps", 128, "--trials", 2, "--set", "learning_starts=100"]
    assert cli(*search, "--out", tmp_path / "search") == 0
    assert "n_step" in (tmp_path / "search" / "best.yaml").read_text()


def test_mujoco_draws_without_a_display_or_names_the_package(train, monkeypatch, capsys):
    run = train("a2c", "HalfCheetah-v5", **TINY)
    monkeypatch.delenv("DISPLAY", raising=False)
    process = start_cli("video", run.dir, "--out", run.dir / "a.gif", "--seconds", 0.15)
    assert process.communicate()[1] == "" and process.returncode == 0
    with Image.open(run.dir / "a.gif") as gif:
        assert np.std(gif.convert("L")) > 10
    monkeypatch.setenv("MUJOCO_GL", "disabled")
    assert cli("video", run.dir, "--out", run.dir / "b.gif") == 2 and "libosmesa6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("video nowhere --out a.mp4", "not a run folder"),
        ("plot nowhere --out a.png", "not a run folder"),
        ("video fresh --out a.mp4", "no checkpoint yet"),
        ("export fresh --out a.onnx", "no checkpoint yet"),
        ("plot fresh --out a.png", "No episode has ended yet"),
        ("video run --out a.mp4", "cannot render"),
        ("video run --out a.avi", "must end in .mp4 or .gif"),
        ("plot run --out a.jpg", "must end in .png or .svg"),
        ("export run --out a.pt", "must end in .onnx or .json"),
        ("plot run --out no/a.png", "folder does not exist"),
        ("train a2c CartPole-v1 --seeds 1,1", "A seed stands twice".lower()),
        ("tune a2c CartPole-v1 --out a --space run/config.yaml", "algorithm: it is fixed"),
    ],
)
def test_bad_input_gets_one_line(train, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    train("a2c", Counter, out="run", **TINY)
    os.mkdir("fresh")
    shutil.copy("run/config.yaml", "fresh")
    assert cli(*arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and sorted(os.listdir()) == ["fresh", "run"]


def test_without_an_extra_the_line_that_installs_it_is_printed(train, monkeypatch, capsys):
    run = train("a2c", Counter, **TINY)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert cli("plot", run.dir, "--out", run.dir / "a.png") == 2
    assert "-m pip install 'matplotlib>=" in capsys.readouterr().err


def test_the_interquartile_mean_ignores_outliers_and_its_interval_holds_it():
    middle, low, high = plot.interquartile(np.array([-100, 1, 2, 3, 4, 5, 6, 1000.0]))
    assert middle == 3.5 and low < middle < high


def test_seeds_are_grouped_a_run_may_be_under_way_and_odd_names_stay_text(tmp_path, capsys):
    group, lone = tmp_path / "_$x^$ <b>&", tmp_path / "a\x1b[2J"
    assert cli("train", "a2c", "toys:Counter", "--steps", 36, "--seeds", "0,1,2", "--out", group, *FLAGS) == 0
    assert (
        cli(
            "train",
            "ppo",
            "toys:Counter",
            "--steps",
            12,
            "--set",
            "env_kwargs.reward=2",
            "--out",
            lone,
            *FLAGS,
        )
        == 0
    )
    assert config_file.read(group / "seed-2" / "config.yaml")["seed"] == 2
    for name, half in (("episodes.csv", "48,1.0,9"), ("metrics.jsonl", '{"ste')):
        with (lone / name).open("a") as file:
            file.write(half)
    capsys.readouterr()
    assert cli("plot", group, lone, "--out", tmp_path / "a.svg", "--x", "time") == 0
    rows = capsys.readouterr().out.splitlines()
    assert rows[1].removeprefix(str(group)).split() == ["3", "36", "3.0", "3.0", "to", "3.0"]
    assert rows[2].split() == [f"{tmp_path}/a\\x1b[2J", "1", "12", "6.0", "-"]
    assert any(text.endswith("_$x^$ <b>&") for text in texts(tmp_path / "a.svg"))
    assert cli("plot", lone, "--health", "--out", tmp_path / "b.svg") == 0
    assert {"entropy", "kl", "explained variance", "policy lag", "learning"} <= set(texts(tmp_path / "b.svg"))


def test_attention_is_drawn_for_each_agent(tmp_path):
    info = {"attention": np.full((1, 4, 2), 0.5)}
    pa.draw_attention({"$a$": info, "b": info, "fixed": {}}, tmp_path / "a.svg")
    assert {"$a$", "b", "entity"} <= set(texts(tmp_path / "a.svg"))


class Fading(Counter):
    """Each new copy pays less, so each evaluation is worse than the one before."""

    copies = 0

    def __init__(self):
        Fading.copies += 1
        super().__init__(reward=-Fading.copies)


def test_evaluation_during_training_keeps_the_best_and_changes_no_weight(train):
    plain, watched = (
        train("ppo", "CartPole-v1", **TINY | {"steps": 60}, **more) for more in ({}, {"eval_every": 20})
    )
    assert same_weights(plain.agent.get_weights(), watched.agent.get_weights())
    run = train("a2c", Fading, **TINY | {"steps": 84}, eval_every=30, eval_episodes=1)
    events = EventAccumulator(str(run.dir)).Reload().Scalars("eval_return")
    assert [event.step for event in events] == [36, 60, 84] and events[0].value > events[1].value
    assert [path.name for path in run.dir.glob("checkpoints/best-*")] == ["best-000000000036"]


def test_a_callback_logs_and_stops_and_tensorboard_forgets_what_was_done_again(train):
    def callback(update):
        update.metrics["mine"] = np.float32(len(update.episodes))
        return update.steps == 24

    run = train("a2c", Counter, **TINY | {"steps": 36}, callback=callback, checkpoint_seconds=0)
    assert (run.summary["status"], run.summary["steps"]) == ("stopped", 24)
    assert json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])["mine"] == 4
    shutil.rmtree(run.dir / "checkpoints" / "step-000000000024")
    pa.resume(run.dir, quiet=True)
    assert [event.step for event in EventAccumulator(str(run.dir)).Reload().Scalars("episodes")] == [
        12,
        24,
        36,
    ]


def test_a_search_finds_the_better_setting_prunes_goes_on_and_writes_a_config(tmp_path, capsys):
    out, space = tmp_path / "what? 100%", tmp_path / "space.yaml"
    choices = [{"reward": reward} for reward in (1, 2, 5)]
    space.write_text(
        json.dumps({"env_kwargs": choices, "epochs": {"low": 1, "high": 2}, "gamma": {"low": 0, "high": 1}})
    )
    command = ["tune", "impala", "toys:Counter", "--steps", 120, "--out", out, *FLAGS]
    assert (
        cli(*command, "--space", space, "--trials", 3) == 0 == cli(*command, "--space", space, "--trials", 12)
    )
    output = capsys.readouterr().out
    assert output.count("Trial ") == 12 and "pruned" in output and (out / "study.db").exists()
    assert "reward" not in output and not any(path.stat().st_mode & 0o077 for path in out.glob("[!.]*"))
    assert cli("train", "--config", out / "best.yaml", "--out", tmp_path / "run") == 0
    assert pa.evaluate(tmp_path / "run", 1).returns == [15]
    assert cli(*command) == 2 and "other settings" in capsys.readouterr().err


@pytest.mark.skipif(
    bool(why_impossible()), reason="it looks for the host's address, so it runs in a namespace"
)
def test_the_doctor_reports_and_gives_cures():
    command = ["unshare", "--net", "--uts", "sh", "-c", 'hostname 127.0.0.1; exec "$@"', "-", sys.executable]
    result = subprocess.run([*command, "-m", "parl_agents", "doctor", "Taxi"], capture_output=True, text=True)
    lines = {line[9:].partition(":")[0]: line for line in result.stdout.splitlines()}
    assert (
        result.returncode == 0
        and "GFLOP/s" in lines["CPU kernels"]
        and "oneDNN" in lines["fast layers"]
        and "repeats from a seed" in lines["Taxi"]
    )
    assert (
        lines["PARL"].startswith("ok")
        and lines["xparl"].startswith("PROBLEM")
        and "/etc/hosts" in lines["xparl"]
    )
