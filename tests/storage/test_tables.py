"""Tables as datasets."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.families import datasets
from parl_agents.settings.groups import RunSettings
from parl_agents.storage import dataset_files

ROLES = {"observations": ["x", "y"], "actions": "u", "rewards": "gain", "episode": "day"}
HEADER = "day,t,x,y,u,gain"
ROWS = [f"{day},{t},{day + t / 4},{-t - 0.5},{t % 2},{t % 2 + 0.25}" for day in (2, 10) for t in range(3)]
CLEAN = "\n".join([HEADER, *ROWS, ""])
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(source, spaces=None, **roles):
    return datasets.read(dataset_files.described(source, {"columns": ROLES | roles, **(spaces or {})}), True)


def saved(folder, text, name="log.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def frame(**changes):
    cells = np.array([row.split(",") for row in ROWS], float)
    return pyarrow.table(dict(zip(HEADER.split(","), cells.T, strict=True)) | changes)


def assert_clean(columns):
    assert columns.arrays["observations"].tolist() == [
        [d + t / 4, -t - 0.5] for d in (2, 10) for t in range(3)
    ]
    assert columns.arrays["actions"].tolist() == [0, 1, 0] * 2
    assert columns.arrays["rewards"].tolist() == [0.25, 1.25, 0.25] * 2
    assert [flags.nonzero()[0].tolist() for flags in columns.endings(None)] == [[2, 5], []]


FORMS = {
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "excel": "\ufeffPlant 7;;;;;\r\n;;;;;\r\n" + GERMAN.upper().replace("\n", "\r\n;;;;;\r\n"),
    "title and blank lines": "Exported today\n\n" + CLEAN.replace("\n", "\n\n  \n"),
    "utf-16": CLEAN.encode("utf-16"),
    "interleaved": "\n".join([HEADER, *(ROWS[i] for i in (3, 0, 1, 4, 2, 5))]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    assert_clean(read(saved(tmp_path, FORMS[form])))


def test_frames_and_parquet_read_alike_and_time_orders_the_rows(tmp_path):
    stamps = [f"2024-01-0{t + 1} 12:00" for t in range(3)] * 2
    shuffled = frame(stamp=stamps).take([4, 2, 0, 5, 3, 1])
    pyarrow.parquet.write_table(shuffled, tmp_path / "log.parquet")
    assert_clean(read(tmp_path / "log.parquet", time="t"))
    assert_clean(read(shuffled, time="stamp"))
    assert read(frame(day=["a", "a", "a", "b", "b", "b"])).last.nonzero()[0].tolist() == [2, 5]
    lists = frame(both=np.transpose([frame()["x"], frame()["y"]]).tolist())
    assert_clean(read(lists.to_pydict(), observations="both"))
    with pytest.raises(pa.InputError, match="row 0 and row 2 have the same 'u'"):
        read(frame(), time="u")


def test_names_are_neither_code_nor_patterns(tmp_path):
    odd = "x\"); SELECT 1; --'"
    saved(tmp_path, CLEAN.replace("0.25", "9"), "log1.csv")
    path = saved(tmp_path, CLEAN.replace("x", '"' + odd.replace('"', '""') + '"'), "log[1].csv")
    assert_clean(read(path, observations=[odd, "y"]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("10.25", ""), "'x' has no value in row 5 below"),
        (CLEAN.replace("10.25", "n/a"), "'x' has 'n/a' in row 5 below"),
        (CLEAN.replace("10.25", "inf"), "'x' has 'inf' in row 5 below"),
        (CLEAN.replace("10,1,", ",1,"), "'day' has no value in row 5 below"),
        (CLEAN.replace("\n2,", "\nNorth,").replace("North,1", "NORTH,1"), "'NORTH' and 'North', which may"),
        (CLEAN[:-6], "row 6 below .* 'gain' has no value"),
        (CLEAN.replace("10.25", "10,25"), "row 5 below the header has 7 cells"),
        (CLEAN.replace("10.25", '"1,250"'), "decimals or thousands"),
        (GERMAN.replace("10,25", "1.250"), "one decimal mark"),
        (CLEAN.replace("day,t", "day,x"), "several columns 'x'"),
        (CLEAN.replace("gain", "profit"), "no column 'gain'.*'profit'"),
        (CLEAN.replace("day,t", "day,é").encode("latin-1"), "UTF-8"),
        (HEADER, "no rows"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(tmp_path, text, cause):
    with pytest.raises(pa.InputError, match=cause):
        read(saved(tmp_path, text))


def test_a_later_check_names_the_row_of_the_table_before_it_was_sorted():
    columns = read(frame(u=[0, 0, 0, 0, 7, 0]).take([3, 4, 5, 0, 1, 2]))
    with pytest.raises(pa.InputError, match=r"the column 'u' has 7\.0 in row 1,"):
        columns.fitted("actions", Discrete(2))


def terminals(source, limit=None, **roles):
    (columns := read(source, **roles)).check_ends(limit)
    terminal, timeout = columns.endings(limit)
    assert columns.last is None or (terminal | timeout)[columns.last].all()
    return terminal.nonzero()[0].tolist()


def test_the_last_row_of_an_id_terminates_unless_flags_the_user_or_a_time_limit_say_otherwise(recwarn):
    uneven = frame(day=[1, 1, 2, 2, 2, 2])
    assert terminals(frame()) == terminals(frame(), limit=3, ends="terminated") == [2, 5]
    assert terminals(uneven) == [1, 5] and terminals(uneven, limit=4) == [1]
    assert terminals(frame(), limit=3) == terminals(uneven, ends="truncated") == []
    assert terminals(frame(Terminated=["false"] * 5 + ["TRUE"])) == [5]
    assert terminals(frame(truncated=[0, 0, 0, 0, 0, 1])) == [2]
    assert terminals(frame(day=[1, 1, 2, 2, 2, 2], done=[0, 1, 0, 0, 0, 1]), limit=4) == [1]
    assert not recwarn
    with pytest.raises(pa.InputError, match="nothing tells where its episodes end"):
        read(frame(), episode=None).check_ends(None)


def test_a_table_that_shows_its_newest_row_first_is_refused_until_time_orders_it():
    flagged, backwards = frame(done=[0, 0, 1, 0, 0, 1]), [5, 4, 3, 2, 1, 0]
    for roles in ({}, {"episode": None}):
        assert terminals(flagged, **roles) == [2, 5]
        with pytest.raises(pa.InputError, match=r"on the first rows of episodes.*Name its time"):
            terminals(flagged.take(backwards), **roles)
    assert terminals(flagged.take(backwards), time="t") == [2, 5]
    assert terminals(frame(day=[1, 2, 2, 3, 3, 3], done=[1, 0, 0, 0, 0, 0])) == [0]
    assert terminals(frame(done=[1, 0, 1, 1, 0, 0]), episode=None) == [0, 2, 3]

    linked, roles = frame(later=[1, 2, 3] * 2), {"observations": "t", "next_observations": "later"}
    assert terminals(linked, **roles) == terminals(linked.take(backwards), time="t", **roles) == [2, 5]
    with pytest.raises(pa.InputError, match="last step of an episode is unknown"):
        terminals(linked.take(backwards), **roles)


def test_spaces_come_from_the_values_or_the_settings():
    free = Box(-np.inf, np.inf, (2,))
    assert read(frame()).own_spaces() == (free, Discrete(2))
    nested = read(frame(), observations={"at": "x,y", "step": "t"}, actions=["u", "t"])
    assert nested.own_spaces() == (Dict({"at": free, "step": Discrete(3)}), MultiDiscrete([2, 3]))
    with pytest.raises(pa.InputError, match="Declare action_space"):
        read(frame(), actions=["u", "x"]).own_spaces()
    declared = read(frame(), {"action_space": "Box([0, -inf], [1, 20])"}, actions=["u", "x"])
    assert declared.own_spaces()[1] == Box(np.float32([0, -np.inf]), np.float32([1, 20]))
    for bad in ("print(1)", "Text(3)", 0, True, {"n": 3}):
        with pytest.raises(pa.InputError, match="for action_space"):
            RunSettings.parse({"action_space": bad})


@pytest.mark.slow
def test_a_run_on_a_table_needs_no_simulator_and_resumes_from_its_config(tmp_path):
    path, out = saved(tmp_path, GERMAN), tmp_path / "run"
    flags = ["columns.obs=x,y", "columns.action=u", "columns.reward=gain", "columns.episode=day"]
    flags += ["action_space=Discrete(4)", "hidden_sizes=[8]", "compile=false"]
    command = ["train", "iql", "--dataset", str(path), "--steps", "2", "--out", str(out)]
    assert main([*command, *(f"--set={flag}" for flag in flags)]) == 0
    assert pa.resume(out, 4, quiet=True).summary["steps"] == 4
    assert pa.load(out).action_space == Discrete(4)
    with pytest.raises(pa.InputError, match="not the data"):
        pa.resume(out, 6, columns=ROLES | {"rewards": "x"})


@pytest.mark.slow
def test_a_table_fills_a_replay_buffer(tmp_path):
    settings = {"dataset": frame(), "columns": ROLES, "steps": 1, "num_envs": 1, "rollout_steps": 1}
    run = pa.train("dqn", "MountainCar-v0", out=tmp_path / "a", quiet=True, hidden_sizes=[8], **settings)
    assert run.agent.buffer.steps == 6 + 1
    with pytest.raises(pa.InputError, match=r"action_space is Discrete\(2\)"):
        pa.train("dqn", "MountainCar-v0", out=tmp_path / "b", action_space=2, **settings)
