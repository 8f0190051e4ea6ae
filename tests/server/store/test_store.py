"""The store's bounds, and what it survives."""

import random
import shutil
import sqlite3
import stat
import time
from contextlib import ExitStack, closing

import pytest

from leadout.config.replies import store_path
from leadout.errors import OptionError
from leadout.server.settings import ServerSettings
from leadout.server.store import database, file
from leadout.server.store.shelf import Record, Shelf, Store

LIMIT = 10**6


@pytest.fixture
def path(tmp_path):
    return store_path(tmp_path)


@pytest.fixture
def start(tmp_path):
    """Gives a new server's store."""

    def store(keys=("a",), folder=str(tmp_path)):
        options = {"api_keys": keys, "kv_cache_dir": folder, "reply_store_bytes": LIMIT}
        made = Store(ServerSettings(served_model_names=("m",), **options))
        return stores.enter_context(closing(made))

    with ExitStack() as stores:
        yield store


def shelf(store, key="a"):
    return Shelf(store, key.encode(), key.encode())


def text(name, size):
    return random.Random(name).randbytes(size).hex()


def put(store, name, size=10, key="a"):
    return shelf(store, key).write([Record(name, {name: text(name, size)})])


@pytest.mark.parametrize("size", [20, 2100, 4200, 40_000])
def test_the_file_keeps_its_limit_and_what_is_in_use(start, path, size, caplog):
    store, count = start(), min(2 * LIMIT // size, 3000)
    put(store, "used")
    for number in range(0, count, 10):
        request, names = shelf(store), map(str, range(number, number + 10))
        assert request.read("used")
        assert request.write([Record(name, {name: text(name, size)}) for name in names])
    assert not shelf(store).read("0") and shelf(store).read(str(number))
    store.close()
    assert LIMIT / 4 < path.stat().st_size < LIMIT and not caplog.records


def test_what_a_key_keeps_does_not_depend_on_another(start):
    def kept(is_alone):
        store, rng = start(("a", "b"), None), random.Random(0)
        for number in range(100):
            assert put(store, str(number), rng.choice([10, 2100, 30_000]))
            assert is_alone or put(store, str(number), 30_000, "b")
        return [bool(shelf(store).read(str(number))) for number in range(100)]

    assert kept(True) == kept(False) and not all(kept(True))


def test_a_key_that_is_gone_gives_up_its_room(start, path):
    for keys in (("a",), ("b", "c")):
        store = start(keys)
        for key in keys:
            assert all(put(store, str(number), 30_000, key) for number in range(40))
        store.close()
    assert path.stat().st_size < LIMIT and shelf(start(keys), "b").read("39")


def test_a_record_that_is_too_large_evicts_nothing(start):
    put(store := start(), "small")
    assert not put(store, "large", LIMIT) and shelf(store).read("small")


def test_what_is_not_used_expires_and_is_erased(start, path, monkeypatch):
    store, now = start(), time.time()
    put(store, "idle", 100_000)
    put(store, "used")
    monkeypatch.setattr(time, "time", lambda: now + 0.9 * database.MOST_IDLE_SECONDS)
    (request := shelf(store)).read("used")
    request.write([])
    monkeypatch.setattr(time, "time", lambda: now + 1.1 * database.MOST_IDLE_SECONDS)
    assert shelf(store).read("used") and not shelf(store).read("idle")
    store.close()
    start().close()
    assert path.stat().st_size < 100_000


def test_only_its_owner_can_read_the_files(start, path):
    path.parent.mkdir(0o755)
    put(start(), "x")
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, *path.parent.iterdir())]
    assert modes == [0o700, 0o600, 0o600, 0o600]


def test_two_servers_share_it_even_after_it_is_removed(start, path):
    first, second = start(), start()
    put(first, "x")
    assert shelf(second).read("x")
    shutil.rmtree(path.parent)
    assert not shelf(second).read("x")
    put(second, "y")
    put(first, "z")
    first.close()
    assert shelf(second).read("z") and shelf(start()).read("y")


def test_what_the_disk_refuses_stays_in_memory(start, path, monkeypatch, caplog):
    monkeypatch.setattr(file, "_LOCK_SECONDS", 0)
    request = shelf(store := start())
    request.write([Record("old", {"old": 1}, {"mark": "old"})])
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert request.write([Record("new", {"new": 2}, {"mark": "new"})]) and put(store, "more")
        assert [request.read("old"), request.read("new"), request.follow("mark")] == [1, 2, None]
    assert len(caplog.records) == 1 and "kept in memory" in caplog.text
    assert put(store, "later") and shelf(start()).read("later")


def test_a_later_releases_file_is_left_as_it_is(start, path, caplog):
    start().close()
    with closing(sqlite3.connect(path)) as later:
        later.execute(f"PRAGMA user_version = {database.VERSION + 1}")
    before = path.read_bytes()
    assert put(store := start(), "x") and shelf(store).read("x")
    assert path.read_bytes() == before and "another release" in caplog.text


def test_a_file_that_is_no_database_is_set_aside(start, path, caplog):
    path.parent.mkdir()
    path.write_text("not a database" * 100)
    assert put(start(), "x") and shelf(start()).read("x")
    assert (path.parent.with_suffix(".damaged") / path.name).read_text().startswith("not a")
    assert "damaged" in caplog.text


def test_a_damaged_total_does_not_close_the_store(start, path):
    put(store := start(), "x")
    with closing(sqlite3.connect(path)) as damaged, damaged:
        damaged.execute("UPDATE owners SET size = 1 << 40")
    assert put(store, "y") and shelf(start()).read("y")


def test_damage_loses_entries_and_never_changes_one(start, path):
    store, names = start(), list(map(str, range(12)))
    for name in names:
        put(store, name, 700)
    store.close()
    sound, rng, lost = path.read_bytes(), random.Random(0), set()
    for _ in range(60):
        damaged = bytearray(sound[: rng.choice([None, None, None, rng.randrange(len(sound))])])
        for _ in range(rng.choice([1, 10, 100])):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir()
        path.write_bytes(damaged)
        store = start()
        found = [shelf(store).read(name) for name in names]
        assert all(value in (None, text(n, 700)) for n, value in zip(names, found, strict=True))
        lost.add(found.count(None))
        assert put(store, "new")
        store.close()
    assert {0, 1, len(names)} <= lost


@pytest.mark.parametrize(("size", "cause"), [(-1, "at least"), (5, "at least"), (2**30, "needs")])
def test_a_size_that_cannot_be_kept_is_refused(size, cause):
    with pytest.raises(OptionError, match=cause):
        ServerSettings(served_model_names=("m",), reply_store_bytes=size)
