"""What the doctor reports."""

import subprocess
import sys

import numpy as np
import pytest
from namespaces import why_impossible
from toys import Counter

from parl_agents.envs.environment import Environment
from parl_agents.tools import doctor


@pytest.mark.slow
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


class Unseeded(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.random(), *rest


@pytest.mark.parametrize(
    ("env", "verdict"),
    [
        (Unseeded, "does NOT repeat"),
        ("teams:Signs", "repeats from"),
        ("classic/tictactoe_v3", "repeats from"),
    ],
)
def test_random_play_tells_whether_an_environment_repeats(monkeypatch, env, verdict):
    monkeypatch.setattr(doctor, "_STEPS", 10)
    assert verdict in doctor._environment(Environment(env))
