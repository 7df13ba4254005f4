"""Readers of the files in a run's folder."""

import csv
import json


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def episode_rows(folder):
    with (folder / "episodes.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def episodes(folder):
    """Return the columns that do not depend on the clock."""
    return [(row["steps"], row["return"], row["length"]) for row in episode_rows(folder)]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
