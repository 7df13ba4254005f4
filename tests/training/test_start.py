"""Starting a run in a thread, or after PARL has been imported."""

import os
import subprocess
import sys
import threading

import pytest
from toys import Counter, same_weights

import parl_agents as pa

TINY = {"num_envs": 2, "rollout_steps": 6}


def test_a_second_thread_is_refused_while_one_trains(train):
    refusals = []

    def other():
        with pytest.raises(pa.InputError, match="Another thread") as refusal:
            train("a2c", Counter, steps=12, **TINY)
        refusals.append(refusal)

    def callback(_):
        (thread := threading.Thread(target=other)).start()
        thread.join()

    run = train("a2c", Counter, steps=24, callback=callback, **TINY)
    alone = train("a2c", Counter, steps=24, **TINY)
    assert len(refusals) == 2 and same_weights(run.agent.get_weights(), alone.agent.get_weights())


IN_A_THREAD = """
import sys, threading
import parl_agents as pa

def train(out):
    run = pa.train("ppo", "CartPole-v1", steps=32, num_envs=2, rollout_steps=16, actors=0, out=out)
    print(sum(float(abs(array).sum()) for array in run.agent.get_weights().values()), file=sys.stderr)

(thread := threading.Thread(target=train, args=["first"])).start()
thread.join()
train("second")
"""


@pytest.mark.slow
def test_the_first_run_of_a_process_may_be_in_a_thread(tmp_path):
    done = subprocess.run([sys.executable, "-c", IN_A_THREAD], cwd=tmp_path, capture_output=True, text=True)
    first, second = done.stderr.splitlines()[-2:]
    assert done.returncode == 0 and float(first) == float(second)


@pytest.mark.slow
def test_a_parl_that_was_imported_first_gets_paddles_classes(tmp_path):
    pytest.importorskip("parl")
    program = "import parl, parl_agents; print(parl.Model.__module__, parl.algorithms.A2C.__name__)"
    env = {name: value for name, value in os.environ.items() if name != "PARL_BACKEND"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.endswith("parl.core.paddle.model A2C\n")
