"""Machines other than the one that runs the tests: containers, GPUs, other start methods, missing extras."""

import importlib.metadata
import importlib.util
import os
import platform
import shlex
import subprocess
import sys

import paddle
import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from toys import ROOT, Counter

import parl_agents as pa
from parl_agents import _cgroups, _install, _runtime
from parl_agents.backend import process
from parl_agents.backend.tensors import choose_device
from parl_agents.families import memory_check
from parl_agents.tools import doctor

TINY = {"steps": 12, "num_envs": 2, "rollout_steps": 6}


@pytest.mark.parametrize(
    ("memberships", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "200000 100000", "memory.max": "5000"}, 2, 5000),
        (
            "0::/jobs/7",
            {"jobs/cpu.max": "250000 100000", "jobs/7/cpu.max": "max 100000", "jobs/7/memory.max": "70"},
            3,
            70,
        ),
        (
            "4:memory:/a\n2:cpu,cpuacct:/docker/unseen\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "900",
            },
            1,
            900,
        ),
        (
            "1:cpu:/\n0::/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000", "memory.max": "10"},
            64,
            10,
        ),
    ],
)
def test_threads_and_memory_go_by_the_own_cgroup(tmp_path, monkeypatch, memberships, files, cores, memory):
    for name, text in (files | {"own": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_cgroups, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(_cgroups, "_MOUNTS", tmp_path)
    monkeypatch.setattr(_cgroups, "cpu_quota", _cgroups.cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (_runtime.cores(), memory_check.available()) == (cores, memory)


@pytest.mark.skipif(not importlib.util.find_spec("parl"), reason="it is about PARL's import")
@pytest.mark.slow
def test_under_spawn_a_script_runs_once_and_gets_parls_classes(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing as mp, parl_agents as pa\n"
        "print('running', flush=True)\n"
        "mp.set_start_method('spawn', force=True)\n"
        "print(pa.Model.__mro__[1].__module__, mp.get_start_method())"
    )
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("running\nparl.core.paddle.model spawn\n", "")


@pytest.fixture
def two_gpus(monkeypatch):
    """Only Paddle's account of its devices. All still computes on the CPU."""
    chosen = ["gpu:1"]
    monkeypatch.setattr(paddle.device, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(paddle, "get_device", lambda: chosen[-1])
    monkeypatch.setattr(paddle, "set_device", chosen.append)
    return chosen


def test_the_current_gpu_stays_unless_another_is_named(two_gpus):
    for device, expected in [("gpu", "gpu:1"), ("gpu:0", "gpu:0"), ("cpu", "cpu")]:
        choose_device(device, list)
        assert two_gpus[-1] == expected
    with pytest.raises(pa.InputError, match="sees 2 GPUs"):
        choose_device("gpu:2", list)


def test_load_goes_by_the_runs_device_or_else_says_so(train, request, warned):
    run, config = (run := train("a2c", Counter, device="cpu", compile=False, **TINY).dir), run / "config.yaml"
    stored = config.read_text()
    config.write_text(stored.replace("device: cpu", "device: gpu:7"))
    assert len(pa.load(run).predict([[0.0]])) == 1 and "device=gpu:7, which is not here" in warned()
    with pytest.raises(pa.InputError, match="device=gpu:7"):
        pa.load(run, device="gpu:7")
    config.write_text(stored)
    chosen = request.getfixturevalue("two_gpus")
    pa.load(run)
    assert chosen == ["gpu:1", "cpu"]


def test_the_doctor_sees_both_builds_of_paddle(monkeypatch, capsys):
    assert doctor._report("build", doctor._build, is_needed=False)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "3.3.1")
    assert not doctor._report("build", doctor._build, is_needed=False)
    assert "pip uninstall paddlepaddle paddlepaddle-gpu" in capsys.readouterr().out


@pytest.mark.parametrize("extra", ["cluster", "datasets", "export", "plot", "tune", "video"])
def test_an_install_line_names_the_packages_of_its_extra(extra):
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    packages = [line.partition(";")[0] for line in project["optional-dependencies"][extra]]
    words = shlex.split(_install.command(extra))
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    assert list(map(Requirement, words[4:])) == list(map(Requirement, packages))


@pytest.mark.slow
def test_a_program_starts_no_team_of_threads_and_ends_in_silence_while_it_holds_an_output(tmp_path):
    program = """
import parl_agents as pa, paddle, psutil, threadpoolctl
from parl_agents._runtime import cores
from parl_agents.models.encoders import small
pa.Model
before = psutil.Process().num_threads()
y = small((4, 42, 42))(paddle.zeros([256, 4, 42, 42]))
assert psutil.Process().num_threads() <= before + cores() - 1
pa.train("a2c", "CartPole-v1", steps=8, out="run", quiet=True)
print({one["num_threads"] for one in threadpoolctl.threadpool_info() if one["user_api"] == "blas"})
"""
    env = os.environ | {"OMP_NUM_THREADS": "4"}
    command = [sys.executable, "-c", program]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=env)
    assert not ended.returncode and "Traceback" not in ended.stderr, ended.stderr
    assert ended.stdout == "{1}\n"


@pytest.mark.skipif(Version(platform.libc_ver()[1] or "0") < Version("2.35"), reason="it needs glibc 2.35")
@pytest.mark.parametrize(("env", "is_reused"), [({}, True), ({"MALLOC_MMAP_THRESHOLD_": "131072"}, False)])
def test_a_freed_batch_stays_in_the_process_unless_the_user_has_tuned_the_allocator(env, is_reused):
    program = """
import numpy, psutil
from parl_agents.backend.process import tune_process
tune_process()
before = psutil.Process().memory_info().rss
numpy.ones(100_000_000, numpy.uint8)
print(psutil.Process().memory_info().rss - before)
"""
    kept = int(subprocess.check_output([sys.executable, "-c", program], env=os.environ | env))
    assert kept == pytest.approx(100e6 * is_reused, abs=10e6)


@pytest.mark.parametrize(
    ("vendor", "flags", "kernels"),
    [
        ("AuthenticAMD", "avx2 fma avx512f avx512cd avx512bw avx512dq avx512vl", "7"),
        ("AuthenticAMD", "avx2 fma avx512f", "5"),
        ("AuthenticAMD", "avx fma", None),
        ("GenuineIntel", "avx2 fma", None),
    ],
)
def test_mkl_kernels_are_only_those_that_an_amd_cpu_has(vendor, flags, kernels):
    assert process.mkl_kernels(f"vendor_id\t: {vendor}\nflags\t\t: {flags}\n\n") == kernels


def test_onnx_runtimes_telemetry_is_off_before_it_loads():
    code = "import os, sys, parl_agents\n"
    code += "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "1 False\n"
