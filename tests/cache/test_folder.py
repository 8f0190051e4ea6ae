import errno
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from leadout.cache.disk.folder import PageFolder, record_bytes
from leadout.errors import OptionError

PAGE_BYTES = 10_000
RECORD_BYTES = record_bytes(PAGE_BYTES)


def key(number):
    return f"{number:032x}"


def page(number):
    return random.Random(number).randbytes(PAGE_BYTES)


def write(folder, number, age=0, is_spare=False):
    record = memoryview(mmap.mmap(-1, RECORD_BYTES))
    record[:PAGE_BYTES] = page(number)
    folder.write(key(number), record, PAGE_BYTES, age, is_spare=is_spare)


def read(folder, number):
    record = memoryview(mmap.mmap(-1, RECORD_BYTES))
    return bytes(record[:PAGE_BYTES]) if folder.read(key(number), record) else None


def size(folder):
    return sum(path.stat().st_size for path in folder.path.iterdir())


def test_a_page_comes_back_and_only_its_owner_can_read_it(tmp_path):
    mask = os.umask(0)
    try:
        write(folder := PageFolder(tmp_path / "new" / "cache", None), 1)
    finally:
        os.umask(mask)
    assert read(PageFolder(folder.path.parent, None), 1) == page(1)
    paths = folder.path.parent, folder.path, *folder.path.iterdir()
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}


def test_a_file_of_version_1_is_laid_out_as_documented(tmp_path):
    write(folder := PageFolder(tmp_path, None), 1)
    stored = (folder.path / key(1)).read_bytes()
    assert stored[:-16] == page(1).ljust(12288 - 32, b"\0") + b"leadout page\1\0\0\0"


def test_any_damage_is_a_miss(tmp_path):
    folder, rng = PageFolder(tmp_path, None), random.Random(0)
    write(folder, 1)
    write(folder, 2)
    path, foreign = folder.path / key(1), (folder.path / key(2)).read_bytes()
    whole = path.read_bytes()
    places = [*rng.sample(range(RECORD_BYTES), 40), *range(RECORD_BYTES - 32, RECORD_BYTES)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in (*flipped, foreign, b"", whole[:4096], whole[:-1], bytes(len(whole))):
        path.write_bytes(damaged)
        assert read(folder, 1) is None and not path.exists()
    os.mkfifo(path)
    assert read(folder, 1) is None


def test_the_least_recently_used_go_and_other_files_stay(tmp_path):
    folder = PageFolder(tmp_path, 20 * RECORD_BYTES)
    (notes := folder.path / "notes.txt").touch()
    for number in range(100):
        write(folder, number, age=1000 - number)
        assert folder.touch(key(0), 0)
        assert size(folder) <= folder.limit_bytes
    kept = [number for number in range(100) if folder.has(key(number))]
    assert kept == [0, *range(101 - len(kept), 100)] and len(kept) >= 16
    PageFolder(tmp_path, 5 * RECORD_BYTES).trim()
    assert size(folder) <= 5 * RECORD_BYTES and notes.exists()


def test_two_servers_keep_one_limit_whatever_a_crash_left(tmp_path):
    folders = [PageFolder(tmp_path, 30 * RECORD_BYTES) for _ in range(2)]
    (folders[0].path / "partial").write_bytes(b"half")
    (folders[0].path / "usage").write_bytes(b"\1" * 16)

    def fill(side):
        for number in range(side * 100, side * 100 + 200):
            write(folders[side], number)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(fill, range(2)))
    assert 20 * RECORD_BYTES < size(folders[0]) <= 30 * RECORD_BYTES
    assert all(read(folders[0], number) in (None, page(number)) for number in range(300))


def test_a_full_disk_leaves_no_part_of_a_page(tmp_path, monkeypatch):
    folder, real = PageFolder(tmp_path, None), os.write
    monkeypatch.setattr(os, "write", lambda descriptor, data: real(descriptor, data[:4096]))
    with pytest.raises(OSError) as raised:
        write(folder, 1)
    assert raised.value.errno == errno.ENOSPC
    assert [path.name for path in folder.path.iterdir()] == ["usage"]


@pytest.mark.parametrize(("code", "survives"), [(errno.EFAULT, True), (errno.EIO, False)])
def test_a_failed_read_removes_nothing_and_direct_access_is_optional(
    tmp_path, monkeypatch, code, survives
):
    write(folder := PageFolder(tmp_path, None), 1)
    real = os.readv

    def failing_once(*arguments):
        monkeypatch.setattr(os, "readv", real)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "readv", failing_once)
    assert read(folder, 1) == (page(1) if survives else None)
    assert read(folder, 1) == page(1)


def test_a_folder_that_cannot_be_trusted_or_made_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(OptionError, match="--kv-cache-dir: cannot use"):
        PageFolder(tmp_path / "file", None)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.raises(OptionError, match="another user"):
        PageFolder(tmp_path, None)


@pytest.mark.parametrize("seed", range(3))
def test_spare_pages_never_change_which_others_are_kept(tmp_path, seed):
    rng, limit, most_spare = random.Random(seed), 40 * RECORD_BYTES, 0
    plain, mixed = PageFolder(tmp_path / "plain", limit), PageFolder(tmp_path / "mixed", limit)
    for number in range(100):
        write(plain, number), write(mixed, number)
        write(mixed, rng.choice([number, 1000 + number]), is_spare=True)
        kept = [[folder.has(key(each)) for each in range(100)] for folder in (plain, mixed)]
        assert kept[0] == kept[1] and size(mixed) <= limit
        most_spare = max(most_spare, (size(mixed) - size(plain)) // RECORD_BYTES)
    assert most_spare > 5
