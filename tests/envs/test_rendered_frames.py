"""The frames that users' environments render, on their way into a video."""

import numpy as np
import pytest
from test_vector import SHORT
from toys import Counter

from parl_agents.envs.calls import WarnOnce
from parl_agents.tools.video import FrameConverter


@pytest.mark.parametrize(
    "frame",
    [
        np.full((6, 8, 3), 0.6),
        np.full((6, 8, 4), 153.0, np.float32),
        np.full((3, 6, 8), 153),
        np.full((6, 8), 153, np.uint8),
        np.full((6, 8, 1), 0.6, np.float16),
    ],
)
def test_any_rendered_frame_becomes_rgb_bytes(frame):
    np.testing.assert_array_equal(
        FrameConverter(WarnOnce())(frame), np.full((6, 8, 3), 153, np.uint8), strict=True
    )


def test_a_dark_frame_keeps_the_scale_of_those_before_it():
    convert = FrameConverter(WarnOnce())
    assert [convert(np.full((6, 8, 3), value)).max() for value in (200.0, 1.0)] == [200, 1]
    with pytest.warns(UserWarning, match="clipped"):
        assert convert(np.full((6, 8, 3), 300.0)).min() == 255


class Glowing(Counter):
    def __init__(self, render_mode=None):
        super().__init__()

    def render(self):
        return np.full((16, 16, 3), [1.0, 0.6, 0.0], np.float32)


def test_a_video_of_float_frames_shows_them(train, tmp_path):
    from PIL import Image

    from parl_agents.cli import main

    assert main(["video", str(train("a2c", Glowing, **SHORT).dir), "--out", str(tmp_path / "a.gif")]) == 0
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.convert("RGB").getpixel((0, 0)) == (255, 153, 0)
