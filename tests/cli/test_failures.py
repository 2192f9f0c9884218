"""Advice in the command line's own words, and what is left when a command is stopped."""

import errno
import os
import signal
import stat
import subprocess
import sys

import pytest

import posenc
from posenc import _files

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, modes and /dev")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_version(cli):
    assert cli("--version") == (0, f"posenc {posenc.__version__}\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare -o out --dim 12", "each head has 3; use an even width for each, as with --dim 16"),
        ("compare -o out --dim 15", "--dim 15 must be a multiple of --heads 4"),
        ("compare -o out --batch-size 0", "--batch-size must be at least 1, but got 0"),
        ("compare -o out --encoding klingon x", "unknown --encoding klingon; some usual ones"),
        ("compare -o out dim=3", "there is no file or folder 'dim=3'"),
        ("compare -o out --device meta", "cannot use --device meta: "),
        ("evaluate model text --length 9 --device meta", "cannot use --device meta: "),
        ("extend model -o out", "give either --length, in tokens, or --image-size, in pixels"),
        ("plot wavelengths -o p.png --factor 1e308", "--factor must be at most 1,073,741,824, but got 1e+308"),
        ("plot biases -o p.png --heads 65536", "--heads must be at most 32,768"),
        ("plot scores -o p.png --dim 3", "as with --dim 4"),
        ("plot scores -o p.png --rules none --rules Odd", "unknown rule 'odd'"),
        ("table 5 4 -o dim=4.npy --offset 4611686018427387905", "--offset must be at most"),
    ],
)
def test_a_message_names_the_flag(arguments, message, cli):
    status, out, error = cli(*arguments.split())
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error


def test_a_name_that_looks_like_an_argument_stays_as_typed(cli, tmp_path):
    (tmp_path / "offset=4.npy").touch()
    error = cli("table", 5, 4, "-o", "offset=4.npy")[2]
    assert error == "posenc: offset=4.npy already exists; choose another name, or pass --force to replace it\n"


@posix
@pytest.mark.parametrize("mode", [0o600, 0o444])
def test_a_replaced_file_keeps_its_mode(mode, cli, tmp_path):
    (tmp_path / "t.npy").touch(mode)
    assert cli("table", 5, 4, "-o", "t.npy", "--force")[0] == 0
    assert stat.S_IMODE((tmp_path / "t.npy").stat().st_mode) == mode


@pytest.mark.parametrize("arguments", ["table 5 4 -o full.npy", "plot waves -o full.svg", "compare -o full --length 8"])
def test_a_full_disk_names_the_file(arguments, cli, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    error = cli(*arguments.split())[2]
    assert error.startswith("posenc: cannot write full")
    assert error.endswith(": No space left on device\n")


@posix
@pytest.mark.parametrize("name", ["p.pdf", "p.png", "p.svg"])
def test_a_picture_that_fills_the_disk_halfway(name, cli, tmp_path):
    import resource

    import matplotlib.font_manager  # noqa: F401 (so that its cache is written before the limit)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        found = cli("plot", "heatmap", "-o", name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (found, os.listdir(tmp_path)) == ((1, "", f"posenc: cannot write {name}: File too large\n"), [])


@posix
def test_force_writes_through_a_link_and_never_replaces_a_pipe(cli, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (target := tmp_path / "elsewhere/t.csv").write_text("old")
    (tmp_path / "link.csv").symlink_to("elsewhere/t.csv")
    assert cli("table", 1, 2, "-o", "link.csv", "--force")[0] == 0
    assert ((tmp_path / "link.csv").is_symlink(), target.read_text()) == (True, "0,1\n")
    os.mkfifo("pipe.csv")
    assert "is a device or a pipe" in cli("table", 1, 2, "-o", "pipe.csv", "--force")[2]


@posix
@pytest.mark.parametrize(("redirection", "cause"), [(">&-", "output is closed"), (">/dev/full", "output: No space")])
def test_standard_output_that_cannot_be_written(redirection, cause):
    command = ["sh", "-c", f'"$0" -m posenc --version {redirection}', sys.executable]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr


@posix
def test_a_closed_terminal_leaves_nothing_and_nohup_is_respected(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert (cli("table", 5, 4, "-o", "t.npy")[0], os.listdir(tmp_path)) == (130, [])
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert (cli("table", 5, 4, "-o", "t.npy")[0], os.listdir(tmp_path)) == (0, ["t.npy"])
    finally:
        signal.signal(signal.SIGHUP, previous)


@posix
@pytest.mark.parametrize("writer", ["atomic", "atomic_folder"])
def test_the_next_run_removes_what_a_killed_one_left_and_spares_a_live_one(writer, cli, tmp_path):
    script = f"import os, pathlib, posenc._files as f\nwith f.{writer}(pathlib.Path('lost')): os.kill(os.getpid(), 9)"
    (tmp_path / ".posenc-notes.partial").write_text("mine")
    with _files.atomic(tmp_path / "live") as partial:
        partial.write_text("still being written")
        subprocess.run([sys.executable, "-c", script], check=False)
        assert len(list(tmp_path.glob(".posenc-*.partial"))) == 3
        assert cli("table", 5, 4, "-o", "t.npy")[0] == 0
    assert sorted(os.listdir(tmp_path)) == [".posenc-notes.partial", "live", "t.npy"]
