"""Actors: one collector, hosted in the learner's process, in worker processes or on a cluster."""

from parl_agents.actors.base import Actors
from parl_agents.actors.hosts import start_actors

__all__ = ["Actors", "start_actors"]
