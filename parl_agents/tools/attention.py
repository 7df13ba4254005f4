"""Draws the attention weights of a step."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from parl_agents.errors import InputError
from parl_agents.tools import output
from parl_agents.tools.figures import ENDINGS, figure, printable


def draw_attention(info: Mapping[Any, Any], out: str | os.PathLike[str]) -> None:
    """Write a heat map of heads by entities, as PNG or SVG, for the first row of `step.info`."""
    path = output.checked_path(out, *ENDINGS)
    by_agent = {"": info} if "attention" in info and not isinstance(info["attention"], Mapping) else info
    maps = {
        agent: one["attention"][0]
        for agent, one in by_agent.items()
        if isinstance(one, Mapping) and "attention" in one
    }
    if not maps:
        raise InputError("This info has no attention weights. They come from encoder=attention.")
    with figure(path, 1 + 2.6 * len(maps), 3) as page:
        panels = page.subplots(1, len(maps), squeeze=False)[0]
        for axes, (agent, weights) in zip(panels, maps.items(), strict=True):
            image = axes.imshow(weights, vmin=0, vmax=1, aspect="auto")
            axes.set(title=printable(agent), xlabel="entity", ylabel="head")
            axes.locator_params(integer=True, min_n_ticks=1)
        page.colorbar(image, ax=panels, label="weight")
