"""What the doctor reports."""

import subprocess
import sys

import numpy as np
import pytest
from gymnasium.spaces import Dict, MultiBinary
from gymnasium.wrappers import TransformObservation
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


def observing_a_mask(key):
    env, allowed = Counter(), np.ones(Counter().action_space.n, np.int8)
    space = Dict({"count": env.observation_space, key: MultiBinary(len(allowed))})
    return TransformObservation(env, lambda obs: {"count": obs, key: allowed}, space)


@pytest.mark.parametrize(
    ("env", "verdict"),
    [
        (Unseeded, "does NOT repeat"),
        ("teams:Signs", "repeats from"),
        ("classic/tictactoe_v3", "repeats from"),
        (lambda: observing_a_mask("action_mask"), "mask is used"),
        (lambda: observing_a_mask("mask"), "no action_mask"),
        ("Taxi", "mask is used"),
        ("classic/tictactoe_v3", "mask is used"),
    ],
)
def test_random_play_tells_whether_an_environment_repeats_and_has_a_mask(monkeypatch, env, verdict):
    monkeypatch.setattr(doctor, "_STEPS", 10)
    assert verdict in doctor._environment(Environment(env))


def test_an_environment_s_own_error_comes_with_its_line(capsys):
    class Broken(Counter):
        def step(self, action):
            raise AssertionError("illegal")

    assert not doctor._report("mine", lambda: doctor._environment(Environment(Broken)), is_needed=True)
    assert 'raise AssertionError("illegal")' in capsys.readouterr().out
