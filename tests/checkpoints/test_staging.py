"""A GGUF writer that is killed leaves nothing for good, and a live one is left alone."""

import os
import subprocess
import sys

import pytest

from leadout.checkpoints.gguf.writer import write_file
from leadout.errors import OptionError

STALLING_WRITER = """
import os, pathlib, sys
from leadout.checkpoints.gguf.writer import write_file

def data():
    yield bytes(2**20)
    print(flush=True)
    sys.stdin.read()

if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
write_file(pathlib.Path(sys.argv[1]), b"GGUF", data(), 2**21)
"""


def kill_a_writer(path, kind, meanwhile=lambda: None):
    command = [sys.executable, "-c", STALLING_WRITER, path, kind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            meanwhile()
        finally:
            writer.kill()


def test_a_killed_writer_leaves_nothing(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        pytest.skip("this file system has no unnamed files")
    kill_a_writer(tmp_path / "d.gguf", "unnamed")
    assert not list(tmp_path.iterdir())


def test_the_next_run_removes_a_dead_writers_file_and_no_other(tmp_path):
    path, others = tmp_path / "d[1].gguf", {"d[1].gguf.notes.partial", "d1.gguf.0123abcd.partial"}
    for name in others:
        (tmp_path / name).write_text("mine")

    def write_and_count_partials():
        write_file(path, b"GGUF", [b"data"], 4)
        return len({each.name for each in tmp_path.iterdir()} - others - {path.name})

    counts = []
    kill_a_writer(path, "named", lambda: counts.append(write_and_count_partials()))
    assert [*counts, write_and_count_partials()] == [1, 0]
    assert all((tmp_path / name).exists() for name in others)


@pytest.mark.parametrize("kind", ["named", "unnamed"])
def test_a_file_is_whole_readable_and_never_replaced(tmp_path, monkeypatch, kind):
    if kind == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path, usual = tmp_path / "d.gguf", tmp_path / "usual"
    usual.touch()
    for _ in range(2):
        write_file(path, b"GGUF", [b"data"], 4)
    with pytest.raises(OptionError, match="other content"):
        write_file(path, b"GGUF", [b"else"], 4)
    assert (path.read_bytes(), path.stat().st_mode) == (b"GGUFdata", usual.stat().st_mode)
    assert set(tmp_path.iterdir()) == {path, usual}
