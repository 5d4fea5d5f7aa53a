"""Commands on machines that limit, lack or break something."""

import ast
import errno
import fcntl
import graphlib
import os
import resource
import signal
import threading
from pathlib import Path

import psutil
import pytest
import xarray as xr

import ucljax
from tests.helpers import output_of, python, refusal
from ucljax.cli.main import main
from ucljax.sweeps.running.devices import host_memory
from ucljax.sweeps.storing import netcdf

HARD = ("run", "hard", "--d", "3", "--seeds", "8", "--rounds", "100")


@pytest.mark.parametrize("share", [0.1, 0.5, 0.7, 0.99])
def test_a_failed_write_of_the_dataset_is_one_message(tmp_path, capsys, share):
    assert main([*HARD, "--out", str(tmp_path)]) == 0
    before, limits = (
        (tmp_path / "results.nc").read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    capsys.readouterr()
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * len(before)), limits[1]))
    try:
        status = main([*HARD, "--out", str(tmp_path)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (message,) = capsys.readouterr().err.splitlines()
    assert (status, "too large" in message, "results.nc" in message) == (1, True, True)
    assert (tmp_path / "results.nc").read_bytes() == before


def test_a_signal_while_the_dataset_is_written_is_not_swallowed(tmp_path, monkeypatch):
    write, once = netcdf._Patient.write, threading.Lock()

    def signalling(file, data):
        if file.tell() and once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGTERM)
        return write(file, data)

    monkeypatch.setattr(netcdf._Patient, "write", signalling)
    assert main([*HARD, "--out", str(tmp_path)]) == 143
    xr.testing.assert_equal(
        ucljax.load(tmp_path), ucljax.sweep("hard", d=3, seeds=8, rounds=100, progress=False)
    )


@pytest.mark.parametrize(
    ("line", "limits"),
    [
        ("0::/job/step", {"job/memory.max": 2**33, "job/step/memory.max": "max"}),
        ("0::/outside/a/container", {"memory.max": 2**33}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**33}),
    ],
)
def test_a_cgroups_limit_is_seen(tmp_path, monkeypatch, line, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | {"proc/self/cgroup": f"1:cpu:/\n{line}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    plenty = psutil.virtual_memory()._replace(available=2**40)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: plenty)
    assert host_memory(tmp_path) == pytest.approx(2**33 - psutil.Process().memory_info().rss, 0.01)
    assert host_memory(tmp_path / "no cgroups") == 2**40


def test_a_file_system_without_flock_is_refused(tmp_path, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert "needs flock" in refusal(capsys, *HARD, "--out", tmp_path)


@pytest.mark.long
def test_a_truncated_cache_is_mended_and_any_encoding_gets_the_table(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    command = ("-m", "ucljax", *HARD, "--agent", "mbie-eb", "--gap", "policy")
    assert "e = 0.1" in output_of(python(*command, encoding="cp1252"))
    sizes = {p: p.stat().st_size for kind in ("jit_call*", "traced-*") for p in tmp_path.glob(kind)}
    assert len(sizes) == 5
    for program in sizes:
        program.write_bytes(program.read_bytes()[:100])
    assert "cache" not in python(*command, encoding="cp1252").communicate()[1]
    assert all(program.stat().st_size > size / 2 for program, size in sizes.items())


def test_no_module_imports_itself_through_others():
    root, imports = Path(ucljax.__file__).parent, {}
    for path in root.rglob("*.py"):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        nodes = [n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom)]
        imports[name] = {
            n.module + tail for n in nodes for a in n.names for tail in ("", f".{a.name}")
        }
    assert "ucljax.sweeps.summary" in imports["ucljax.report.results"]
    graphlib.TopologicalSorter(imports).prepare()
