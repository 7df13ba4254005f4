"""Our side of speed.py."""

import tempfile

from clock import Clock, given

import parl_agents as pa

if __name__ == "__main__":
    settings = given()
    clock = Clock(settings.get("learning_starts", 0))
    with tempfile.TemporaryDirectory() as out:
        pa.train(**settings, steps=10**9, out=out, quiet=True, callback=lambda one: clock.is_done(one.steps))
