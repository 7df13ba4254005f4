"""Videos of each kind of environment."""

import av
import numpy as np
import pytest
from PIL import Image
from toys import start_cli

from parl_agents.cli import main

pytestmark = pytest.mark.slow

TINY = {"steps": 12, "num_envs": 2, "rollout_steps": 6, "compile": False}


def cli(*arguments):
    return main(list(map(str, arguments)))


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


def test_mujoco_draws_without_a_display_or_names_the_package(train, monkeypatch, capsys):
    run = train("a2c", "HalfCheetah-v5", **TINY)
    monkeypatch.delenv("DISPLAY", raising=False)
    process = start_cli("video", run.dir, "--out", run.dir / "a.gif", "--seconds", 0.15)
    assert process.communicate()[1] == "" and process.returncode == 0
    with Image.open(run.dir / "a.gif") as gif:
        assert np.std(gif.convert("L")) > 10
    monkeypatch.setenv("MUJOCO_GL", "disabled")
    assert cli("video", run.dir, "--out", run.dir / "b.gif") == 2 and "libosmesa6" in capsys.readouterr().err


def test_a_game_has_a_frame_for_each_position(train):
    run = train("a2c", "classic/tictactoe_v3", **TINY).dir
    assert cli("video", run, "--out", run / "a.mp4") == 0
    with av.open(run / "a.mp4") as container:
        assert 6 <= len(list(container.decode())) <= 10
