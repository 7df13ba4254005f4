"""The program of a worker process. It lives only as long as its standard input is open."""

from __future__ import annotations

import os
import queue
import subprocess
import sys
import threading
import time
from typing import Any

from parl_agents.actors.channel import Channel
from parl_agents.actors.remote import Server

_SECONDS_TO_CLOSE = 1
_WATCHDOG = f"read _; sleep {_SECONDS_TO_CLOSE}; kill -s KILL 0"
"""Ends the worker's process group once the learner is gone. No thread can, while C code holds the GIL."""


def main(request_memory: int | None, answer_memory: int | None, lifeline: int | None) -> None:
    if lifeline is not None:
        subprocess.Popen(_WATCHDOG, shell=True, stdin=lifeline, stdout=subprocess.DEVNULL)
        os.close(lifeline)
    requests = Channel(os.fdopen(os.dup(0), "rb"), request_memory)
    answers = Channel(os.fdopen(os.dup(1), "wb"), answer_memory)
    # An environment that prints, or reads, must not touch the channels.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    if (spec := inbox.get()) is not None:
        actor = Server()
        try:
            answers.send(actor.start(spec))
            while (request := inbox.get()) is not None:
                answers.send(actor.answer(request))
        except BrokenPipeError:
            pass  # The learner went while this rollout was under way.
        actor.close()
    sys.stdout.flush()
    os._exit(0)


def _listen(requests: Channel, inbox: queue.SimpleQueue[Any]) -> None:
    """On a thread of its own, so that the learner's end is seen even while an environment hangs."""
    try:
        while True:
            inbox.put(requests.receive())
    except EOFError:
        inbox.put(None)
        time.sleep(_SECONDS_TO_CLOSE)
    finally:
        os._exit(0)
