"""The arguments of the commands around a run."""

from __future__ import annotations

import contextlib
import ipaddress
from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from parl_agents.settings.base import (
    Address,
    Count,
    Integer,
    Natural,
    NonNegative,
    Number,
    Positive,
    Settings,
)


class EvaluationSettings(Settings):
    """The arguments of `evaluate` and of `parl-agents eval`."""

    episodes: Count = Field(le=10_000_000)
    seed: Natural


class VideoSettings(EvaluationSettings):
    """The arguments of `parl-agents video`."""

    seconds: Positive


class RecordSettings(Settings):
    """The arguments of `record`."""

    steps: Count
    seed: Natural


class NodeSettings(Settings):
    """The arguments of `parl-agents cluster`."""

    master: Address | None = None
    address: str | None = None
    port: Annotated[Integer, Field(ge=1, le=65535)] = 8010
    cpus: Annotated[Natural, Field(le=10_000)] | None = None
    wait: NonNegative = 0.0
    foreground: bool = False

    @field_validator("address")
    @classmethod
    def _is_one_address(cls, address: str | None) -> str | None:
        with contextlib.suppress(ValueError):
            if address is None or not (
                (ip := ipaddress.IPv4Address(address)).is_unspecified or ip.is_multicast
            ):
                return address
        raise ValueError("Input should be one IPv4 address of this host, at which the others reach it")


class GroupSettings(Settings):
    """The argument of `parl-agents train --seeds`."""

    seeds: list[Natural]

    @field_validator("seeds")
    @classmethod
    def _are_distinct(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("A seed appears twice")
        return seeds


class StudySettings(Settings):
    """The argument of `parl-agents study`."""

    jobs: Natural | None


class ReportSettings(Settings):
    """The arguments of `parl-agents report`."""

    steps: Count | None
    episodes: Count


class TuneSettings(Settings):
    """The arguments of `parl-agents tune`. `seeds` is the number of runs in each trial."""

    trials: Count = Field(le=1_000_000)
    seeds: Count = Field(le=10_000)


class Range(Settings):
    """The range of a setting in a search space."""

    log: bool = False
    low: Number
    high: Number

    @field_validator("high")
    @classmethod
    def _is_a_range(cls, high: float, others: ValidationInfo) -> float:
        low = others.data.get("low", high)
        if low > high or (others.data.get("log") and low <= 0):
            raise ValueError("A range needs low <= high, and with log also low > 0")
        return high

    @property
    def ends(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        return self.low, self.high
