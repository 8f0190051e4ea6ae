"""Refusals, stops and resumption. The source never changes, and half a result never loads."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc

import pytest
import torch

from leadout.tools.convert import export, shards
from leadout.tools.convert.destination import RECORD
from support import laguna_files, tiny
from support.exports import files_of

# The fifth file is cut short, with no chance to tidy up.
KILLED = """
import os, signal, sys
from leadout.cli.main import main

synced = []
def fsync(handle):
    synced.append(handle)
    if len(synced) == 5:
        os.ftruncate(handle, 100)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
main(sys.argv[1:])
"""


@pytest.fixture
def source(tmp_path, sharded):
    return shutil.copytree(sharded, tmp_path / "a")


def fail_at(monkeypatch, count, error):
    calls = iter(range(count))

    def fsync(_):
        if next(calls, None) is None:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.fixture
def stopped(tmp_path, source, refusal, monkeypatch):
    """The folder of a run whose disk filled up."""
    with monkeypatch.context() as patch:
        fail_at(patch, 3, OSError(errno.ENOSPC, "No space left on device"))
        assert "No space left on device; make room and run the same" in refusal(
            "quantize", "a", "b"
        )
    return tmp_path / "b"


def test_a_killed_run_resumes_to_the_same_files(tmp_path, sharded, report, text_file, monkeypatch):
    flags = ["--layers", "2-4", "--calibration-text", str(text_file)]
    report("quantize", sharded, "whole", *flags)
    command = [sys.executable, "-c", KILLED, "quantize", sharded, "b", *flags]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    left = {path: path.stat().st_ino for path in (tmp_path / "b").glob("*.safetensors")}
    assert len(left) == 3 and not (tmp_path / "b" / "config.json").exists()
    monkeypatch.setattr(export, "calibrate", None)
    report("quantize", sharded, "b", *flags)
    assert files_of(tmp_path / "b") == files_of(tmp_path / "whole")
    assert all(path.stat().st_ino == inode for path, inode in left.items())


def test_a_stop_at_any_file_resumes_to_the_same_files(tmp_path, tiny_model, report, monkeypatch):
    report("quantize", tiny_model(), "whole")
    expected = files_of(tmp_path / "whole")
    for count in range(len(expected)):
        with monkeypatch.context() as patch, pytest.raises(AssertionError):
            fail_at(patch, count, KeyboardInterrupt)
            report("quantize", tiny_model(), count)
        left = files_of(tmp_path / str(count))
        assert len(left) == count and "config.json" not in left
        report("quantize", tiny_model(), count)
        assert files_of(tmp_path / str(count)) == expected


def test_a_finished_run_is_left_alone_and_a_damaged_file_written_again(stopped, report):
    report("quantize", "a", "b")
    expected = files_of(stopped)
    os.truncate(next(stopped.glob("*.safetensors")), 9)
    report("quantize", "a", "b")
    times = {path: path.stat().st_mtime_ns for path in stopped.iterdir()}
    report("quantize", "a", "b")
    assert files_of(stopped) == expected
    assert times == {path: path.stat().st_mtime_ns for path in stopped.iterdir()}


def test_other_work_is_not_resumed(source, stopped, refusal, text_file):
    left = files_of(stopped)
    for flags in (["--format", "fp8"], ["--layers", "1"], ["--calibration-text", text_file]):
        assert 'other settings, {"format": "nvfp4"' in refusal("quantize", "a", "b", *flags)
    with max(source.glob("*.safetensors")).open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\0")
    assert "the source has changed" in refusal("quantize", "a", "b")
    assert files_of(stopped) == left
    tiny.edit_config(stopped, RECORD, version=2)
    assert "another version of Leadout" in refusal("quantize", "a", "b")


def test_a_source_that_changes_meanwhile_gives_no_config(tmp_path, source, refusal, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: os.utime(max(source.glob("*.safetensors")), (1, 1)))
    assert "changed while it was being read" in refusal("quantize", "a", "b")
    assert not (tmp_path / "b" / "config.json").exists()


def test_two_runs_do_not_share_a_folder(stopped, refusal):
    handle = os.open(stopped, os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    assert "another run is writing to b" in refusal("quantize", "a", "b")
    os.close(handle)


def test_room_is_checked_first(tmp_path, source, refusal, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**7)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "needs 0.07 GB, and its disk has 0.01 GB free" in refusal("quantize", "a", "new/b")
    assert not (tmp_path / "new").exists()


def test_the_larger_laguna_returns_to_the_size_of_the_smaller(tmp_path, refusal, monkeypatch):
    """At full size, up to the check of the disk. poolside's 07614121 has 71.92 GB of shards."""
    laguna_files.write_sparse_target(tmp_path / "a", "f8fdfcdc")
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "b needs 72.00 GB" in refusal("quantize", "a", "b", "--layers", "40-47")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a a", "is, or is inside, the input a"),
        ("a a/sub/deeper", "is, or is inside, the input a"),
        ("a link/sub", "is, or is inside, the input a"),
        ("link new/../a", "is, or is inside, the input link"),
        ("a .", "is not empty"),
        ("a full", "full is not empty (it holds notes.txt)"),
        ("a full/notes.txt", "notes.txt is not a folder"),
        ("a full/notes.txt/b", "notes.txt is not a folder"),
        ("a", "DST is missing"),
        ("./absent b", "there is no folder ./absent"),
        ("full b", "config.json"),
        ("model.gguf b", "model.gguf is GGUF"),
        ("a b --layers 3-9", "names 5-9, but the layers are 0-4"),
        ("a b --layers 0", "no unquantised experts; they are in 1-4"),
        ("a b --layers none", "there is nothing to do"),
        ("a b --layers 4-2", "must be numbers and rising ranges"),
        ("a b --layers 1,,2", "must be numbers and rising ranges"),
        ("a b --layers 1-99999999999", "must be numbers and rising ranges"),
        ("a b --format int4", "must be one of nvfp4, fp8, 8bit"),
        ("a b --scales-from a --calibration-text t", "give either"),
        ("a b --scales-revision main", "needs --scales-from"),
        ("a b --max-tokens 9", "needs --calibration-text"),
        ("a b --backend cuda", "needs --calibration-text"),
        ("a b --calibration-text absent.txt", "cannot read absent.txt"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, source, refusal, words, message):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "notes.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    assert message in refusal("quantize", *words.split())
    assert sorted(tmp_path.rglob("*")) == before


def test_weights_that_cannot_be_quantised_are_named(tmp_path, report, refusal):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    source = tiny.write_model(tmp_path / "a")
    report("quantize", "a", "done")
    assert "there is nothing to do" in refusal("quantize", "done", "b")
    assert "this checkpoint has none" in refusal("quantize", "done", "b", "--layers", "1")
    tiny.edit_tensors(source, lambda tensors: tensors[name][3, 4].fill_(torch.inf))
    for format in ("nvfp4", "fp8"):
        assert f"{name} in a/model.safetensors" in refusal("quantize", "a", "b", "--format", format)
    assert list(files_of(tmp_path / "b")) == [RECORD]
    tiny.write_model(tmp_path / "odd", moe_intermediate_size=40)
    assert "NVFP4 needs a multiple of 16" in refusal("quantize", "odd", "b")


def test_a_snapshot_is_copied_without_links_or_old_weights(tmp_path, sharded, report):
    cache, commit = tmp_path / "models--lab--moe", "ab" * 20
    blobs, snapshot = shutil.copytree(sharded, cache / "blobs"), cache / "snapshots" / commit
    for name in ("LICENSE.md", "modeling.py", "pytorch_model.bin", ".gitattributes"):
        (blobs / name).write_text(name)
    (snapshot / "additional_chat_templates").mkdir(parents=True)
    (snapshot / "additional_chat_templates" / "tools.jinja").write_text("{{ tools }}")
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (tmp_path / "b" / "lost+found").mkdir(parents=True)
    origin = report("quantize", snapshot, "b")["source"]
    assert (origin["name"], origin["commit"]) == ("lab/moe", commit)
    assert "Not copied: 'pytorch_model.bin'" in report.log
    names = {path.name for path in (tmp_path / "b").rglob("*") if not path.is_symlink()}
    assert {"LICENSE.md", "modeling.py", "tokenizer.json", "tools.jinja"} <= names
    assert not {"pytorch_model.bin", ".gitattributes"} & names


def test_no_shard_is_held_in_memory(tmp_path, report, monkeypatch):
    source = tiny.write_model(tmp_path / "a", vocab_size=65536)
    monkeypatch.setattr(shards, "CHUNK_BYTES", 2**16)
    report("quantize", source, "first")  # so that what it imports is not counted
    tracemalloc.start()
    report("quantize", source, "b")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < (source / "model.safetensors").stat().st_size / 8
