"""The copies of experts on disk: one for each content, never trusted, and removed when stale."""

import gc
import json
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from leadout.backends.cpu import _native
from leadout.backends.cpu.expert_file import read_records
from leadout.backends.cpu.expert_folder import STALE_SECONDS
from leadout.backends.cpu.packing import Packer
from leadout.checkpoints.stored import StoredMatrix
from leadout.errors import LeadoutError
from leadout.models.precision import Conversion
from support import tiny
from support.engines import ask, request, start
from support.rig import KERNELS, Rig

TOKENS = tiny.random_tokens(60)
WANTED = request(TOKENS, max_tokens=6, seed=1, logprobs=1, ignore_eos=True)


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "a model")


@pytest.fixture
def copies(expert_copies):
    return lambda: sorted(expert_copies.glob("leadout-*.experts"))


@pytest.fixture
def writes(caplog, expert_copies):
    """Whether a start writes a copy. Its reply must be that of the model in memory."""

    def run(folder, **options):
        with closing(start(folder, **options)) as resident:
            expected = ask(resident, WANTED).visible
        caplog.clear()
        with closing(start(folder, expert_memory_bytes=0, **options)) as engine:
            assert ask(engine, WANTED).visible == expected
        return "Writing a copy" in caplog.text

    return run


def flip_a_bit_of_the_last_expert(folder):
    def flip(tensors):
        last = max(name for name in tensors if ".experts." in name and "down" in name)
        tensors[last].view(torch.int16).view(-1)[-1] ^= 1

    tiny.edit_tensors(folder, flip)


def records_of(copy):
    with copy.open("rb") as file:
        return read_records(file)


def zero_the_experts(copy):
    with copy.open("r+b") as file:
        file.write(bytes(sum(record.nbytes for record in records_of(copy))))


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_checksum_shows_each_flipped_bit_and_moved_sector(kernels):
    runtime, generator = _native.Runtime(kernels, 1), np.random.default_rng(0)
    for data in (np.zeros(8192, np.uint8), generator.integers(256, size=8192, dtype=np.uint8)):
        seen = {_native.checksum(runtime, data)}
        for place in range(len(data)):
            changed = data.copy()
            changed[place] ^= 1 << generator.integers(8)
            seen.add(_native.checksum(runtime, changed))
        assert len(seen) == 1 + len(data)
    assert len({_native.checksum(runtime, np.roll(data, 512 * by)) for by in range(16)}) == 16


@pytest.mark.parametrize(("precision", "rows"), [(None, 60), ("nvfp4", 7), ("8bit", 300)])
def test_damage_under_a_running_model_changes_no_bit_and_is_rewritten(
    model, tmp_path, precision, rows
):
    """A long chunk's experts are checked as they are read, and a short one's as they are used."""
    options, generator = {"conversion": Conversion(precision), "length": 320}, random.Random(0)
    tokens = tiny.random_tokens(rows)
    expected = Rig(model, KERNELS[0], **options).logits(tokens)
    rig = Rig(model, KERNELS[0], offload=(0, tmp_path / "copies"), **options)
    copy, size = rig.tiers.path, rig.tiers.sizes[0]
    whole = copy.read_bytes()
    rig.logits(tokens)
    # Sound experts are read once. The last may still be in memory.
    usage = rig.tiers.take_usage()
    assert usage.misses == np.count_nonzero(usage.routed_rows)
    used = np.flatnonzero(usage.routed_rows)[:-1]
    for _ in range(12):
        damaged = bytearray(whole)
        for expert in generator.sample(list(used), generator.choice([1, 3])):
            damaged[expert * size + generator.randrange(size)] ^= 1 << generator.randrange(8)
        copy.write_bytes(damaged)
        assert torch.equal(rig.logits(tokens), expected)
        assert copy.read_bytes() == whole
    os.truncate(copy, len(whole) // 2)
    assert torch.equal(rig.logits(tokens), expected)
    os.truncate(copy, 0)
    copy.unlink()
    assert torch.equal(rig.logits(tokens), expected) and not copy.exists()


def test_damage_between_starts_reaches_neither_a_reply_nor_the_disk_cache(
    model, writes, copies, tmp_path, caplog
):
    assert writes(model)
    with closing(start(model)) as resident:
        expected = ask(resident, WANTED).visible
    zero_the_experts(*copies())
    cached = {"kv_cache_dir": str(tmp_path / "pages")}
    with closing(start(model, expert_memory_bytes=0, **cached)) as engine:
        assert ask(engine, WANTED).visible == expected
    assert "Restoring from the checkpoint" in caplog.text
    with closing(start(model, **cached)) as resident:
        assert ask(resident, WANTED).visible == expected
        assert resident.stats().prefix_disk_hit_tokens
    assert not writes(model) and "Restoring" not in caplog.text


def test_a_damaged_index_is_never_read(model, writes, copies):
    assert writes(model, quantization="nvfp4")
    whole = copies()[0].read_bytes()
    scale = repr(records_of(*copies())[0].matrices[0][3]).encode()
    rescaled = whole.replace(scale, b"9" + scale[1:])
    for damaged in (b"", whole[:-3], whole[4096:], whole[:-8] + b"\xff" * 8, rescaled):
        copies()[0].write_bytes(damaged)
        assert writes(model, quantization="nvfp4")
        assert [copy.read_bytes() for copy in copies()] == [whole]


def test_what_cannot_be_restored_ends_its_requests_and_the_engine_goes_on(model, copies):
    with closing(start(model, expert_memory_bytes=0)) as engine:
        expected = ask(engine, WANTED).visible
        [copy], other = copies(), request(TOKENS[::-1], max_tokens=1)
        whole = copy.read_bytes()
        zero_the_experts(copy)
        tiny.edit_tensors(model, lambda tensors: [each.neg_() for each in tensors.values()])
        with pytest.raises(LeadoutError, match=f"{copy} is damaged .* checkpoint has changed"):
            ask(engine, other)
        shutil.rmtree(model)
        with pytest.raises(LeadoutError, match=f"{copy} is damaged .* cannot read"):
            ask(engine, other)
        copy.write_bytes(whole)
        assert ask(engine, WANTED).visible == expected


def test_one_copy_serves_every_path_and_a_known_path_reads_no_expert(
    model, writes, copies, tmp_path, monkeypatch
):
    assert writes(model)
    before = copies()
    # Another revision, whose experts are the same.
    revised = shutil.copytree(model, tmp_path / "revised")
    tiny.edit_tensors(revised, lambda tensors: tensors["model.norm.weight"].mul_(2))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**5))
    assert not writes(revised)
    moved = model.rename(tmp_path / "moved")
    assert not writes(moved)
    assert copies() == before

    read, original = [], StoredMatrix.read
    monkeypatch.setattr(
        StoredMatrix, "read", lambda *call: read.append(call[0].values.name) or original(*call)
    )
    for folder in (moved, revised):
        start(folder, expert_memory_bytes=0).close()
    assert read and not any(".experts." in name for name in read)

    flip_a_bit_of_the_last_expert(revised)
    with pytest.raises(LeadoutError, match="a copy of the routed experts needs"):
        start(revised, expert_memory_bytes=0)
    assert copies() == before


def test_one_bit_makes_another_copy_even_if_the_checksums_agree(model, tmp_path, monkeypatch):
    other = shutil.copytree(model, tmp_path / "other")
    flip_a_bit_of_the_last_expert(other)

    def copy_of(folder, copies):
        return Rig(folder, KERNELS[0], offload=(0, tmp_path / copies)).tiers.path.read_bytes()

    ours, theirs = copy_of(model, "shared"), copy_of(other, "shared")
    assert ours != theirs == copy_of(other, "alone")
    monkeypatch.setattr(Packer, "checksum", lambda *_: 0)
    assert copy_of(model, "colliding") != copy_of(other, "colliding")


def test_starts_at_the_same_time_write_one_copy(model, tmp_path):
    folders = [model, shutil.copytree(model, tmp_path / "other")]
    with ThreadPoolExecutor(2) as pool:
        rigs = pool.map(lambda each: Rig(each, KERNELS[0], offload=(0, tmp_path / "c")), folders)
        assert {rig.tiers.path for rig in rigs} == set((tmp_path / "c").glob("*.experts"))
    assert len(list((tmp_path / "c").glob("*.experts"))) == 1


def test_a_changed_checkpoint_or_precision_replaces_its_copy(model, writes, copies):
    assert writes(model) and not writes(model)
    assert writes(model, quantization="nvfp4") and len(copies()) == 1
    tiny.edit_tensors(model, lambda tensors: [each.neg_() for each in tensors.values()])
    assert writes(model, quantization="nvfp4") and len(copies()) == 1


@pytest.mark.parametrize("cause", ["deleted", "unused"])
def test_a_stale_copy_goes_once_no_server_uses_it(model, tmp_path, expert_copies, copies, cause):
    other = shutil.copytree(model, tmp_path / "other")
    flip_a_bit_of_the_last_expert(other)

    def survives():
        start(other, expert_memory_bytes=0).close()
        return copy.exists()

    gc.disable()  # closing must be enough to let go of the copy
    try:
        with closing(start(model, expert_memory_bytes=0)):
            [copy], [link] = copies(), expert_copies.glob("*.link")
        assert survives()
        with closing(start(model, expert_memory_bytes=0)):
            if cause == "deleted":
                shutil.rmtree(model)
            else:
                os.utime(link, (time.time() - STALE_SECONDS - 1,) * 2)
            assert survives()
        assert not survives()
    finally:
        gc.enable()
    assert len(list(expert_copies.iterdir())) == 2


def test_a_copy_of_version_1_goes_and_other_files_stay(model, writes, expert_copies, tmp_path):
    expert_copies.mkdir(parents=True)
    index = json.dumps({"version": 1, "identity": "0" * 64, "experts": [[4096, []]]}).encode()
    old = bytes(4096) + index + len(index).to_bytes(8, "little")
    (expert_copies / "a_model-0123456789ab.experts").write_bytes(old)
    (partial := expert_copies / f"leadout-{'1' * 32}.01234567.partial").write_bytes(b"x")
    foreign = {"kept.experts": old, "notes-0123456789ab.experts": b"mine", "a.link": b"[]"}
    for name, data in foreign.items():
        (expert_copies / name).write_bytes(data)
    (symlink := expert_copies / f"leadout-{'0' * 32}.experts").symlink_to(Path(__file__))
    assert writes(model)
    assert {path.name for path in expert_copies.glob("[!l]*")} == foreign.keys()
    assert symlink.is_symlink() and not partial.exists()
