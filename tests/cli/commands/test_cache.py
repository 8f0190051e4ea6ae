"""`leadout cache`, on files that the servers' own code wrote into folders of the test's."""

import json
import os
import subprocess
import sys
from contextlib import closing
from datetime import datetime

import pytest
from huggingface_hub import constants, scan_cache_dir

from leadout.backends.cpu.expert_folder import CopyFolder
from leadout.cache.disk import register
from leadout.cache.disk.folder import BLOCK_BYTES, PageFolder
from leadout.cli.main import main
from leadout.config.replies import store_path
from leadout.server.store.file import DatabaseFile
from support import tiny
from support.engines import ask, request, start

KEY = "a" * 32
EVERYTHING = "--remove", "experts", "pages", "replies"
HOLDING_REPLIES = """
import sys
from pathlib import Path
from leadout.server.store.file import DatabaseFile
file = DatabaseFile(Path(sys.argv[1]), 10**7, [b"owner"])
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _own_caches(tmp_path, monkeypatch, expert_copies):
    monkeypatch.setattr(register, "_FOLDER", "register")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama cache"))


@pytest.fixture
def cache(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main(["cache", "--json", *map(str, words)]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out)

    return run


def kinds(entries):
    return [entry["kind"] for entry in entries]


def tree(folder):
    return {path for path in folder.rglob("*") if not path.is_dir()}


def filled(folder):
    """A `--kv-cache-dir` with one page and a store of replies."""
    PageFolder(folder, None).write(KEY, memoryview(bytearray(BLOCK_BYTES)), 100, 0)
    DatabaseFile(store_path(folder), 10**7, [b"owner"]).close()
    register.remember(folder)
    return folder


def download(hub, name, sizes):
    """Each revision has the weights of its size, and they share one config."""
    folder = hub / f"models--{name.replace('/', '--')}"
    (folder / "blobs").mkdir(parents=True)
    for number, size in enumerate(sizes):
        (snapshot := folder / "snapshots" / (str(number) * 40)).mkdir(parents=True)
        for file, nbytes in (("config.json", 10), ("model.safetensors", size)):
            (folder / "blobs" / str(nbytes)).write_bytes(bytes(nbytes))
            (snapshot / file).symlink_to(f"../../blobs/{nbytes}")
    return folder


def test_a_running_engine_keeps_its_experts_and_goes_on_without_its_pages(
    cache, tiny_model, tmp_path, expert_copies
):
    wanted = request(tiny.random_tokens(100), max_tokens=4, seed=1, ignore_eos=True)
    options = {"kv_cache_dir": "forgotten", "expert_memory_bytes": 0}
    with closing(start(tiny_model(), **options)) as engine:
        expected = ask(engine, wanted).visible
    with closing(start(tiny_model(), **options)) as engine:
        os.chdir(expert_copies)
        experts, pages = cache()["entries"]
        os.chdir(tmp_path)
        assert (experts["models"], experts["locked"]) == ([str(tiny_model())], True)
        assert pages["path"] == str(tmp_path / "forgotten" / "leadout-pages")
        report = cache(*EVERYTHING, status=1)
        assert (report["removed"], kinds(report["kept"])) == ([pages], ["experts"])
        assert ask(engine, wanted).visible == expected
    del engine
    with CopyFolder(expert_copies).locked(wait=True):
        assert "starting" in cache("--remove", "experts", status=1)["kept"][0]["reason"]
    assert cache("--remove", experts["path"])["removed"][0]["bytes"] == experts["bytes"]
    assert tree(expert_copies) == set()


def test_replies_stay_while_a_server_has_them_open(cache, tmp_path):
    store = store_path(filled(tmp_path / "kv"))
    command = [sys.executable, "-c", HOLDING_REPLIES, store]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        before = tree(store.parent)
        assert cache("replies")["entries"][0]["locked"]
        assert "running server" in cache("--remove", "replies", status=1)["kept"][0]["reason"]
        server.kill()  # which leaves its log behind
    assert tree(store.parent) == before and len(before) == 3
    assert kinds(cache("--remove", "replies")["removed"]) == ["replies"]
    assert tree(store.parent) == set()


def test_only_what_leadout_wrote_goes(cache, tmp_path, expert_copies):
    folder, outside = filled(tmp_path / "kv"), filled(tmp_path / "outside")
    store_path(folder).parent.rename(folder / "leadout-replies.damaged")
    filled(folder)
    expert_copies.mkdir()
    (expert_copies / f"leadout-{KEY}.0123abcd.partial").write_text("of a killed start")
    ours = tree(folder) - {folder / "leadout-pages" / "usage"} | tree(expert_copies)
    for name in ("notes", f"leadout-pages/{'b' * 32}", "leadout-replies/replies.sqlite3.bak"):
        (folder / name).write_bytes(bytes(BLOCK_BYTES))
    (expert_copies / "mine-0123456789ab.experts").write_text("not a copy of version 1")
    (folder / "leadout-pages" / ("c" * 32)).symlink_to(outside / "leadout-pages" / KEY)
    (folder / "leadout-replies" / "replies.sqlite3-wal").symlink_to(store_path(outside))
    (expert_copies / f"leadout-{KEY}.experts").symlink_to(store_path(outside))
    download(tmp_path / "hub", "a/b", [5])
    before, size = tree(tmp_path), sum(path.stat().st_size for path in ours)
    removed = cache(*EVERYTHING, "--kv-cache-dir", folder)["removed"]
    assert tree(tmp_path) == before - ours
    assert sum(entry["bytes"] for entry in removed) == size


def test_a_folder_that_is_a_link_is_not_entered(cache, tmp_path, caplog):
    outside, folder = filled(tmp_path / "outside"), tmp_path / "kv"
    folder.mkdir()
    for each in outside.iterdir():
        (folder / each.name).symlink_to(each)
    before = tree(outside)
    assert cache(*EVERYTHING, "--kv-cache-dir", folder)["removed"] == []
    assert tree(outside) == before and "symbolic link" in caplog.text


def test_models_are_measured_as_the_hub_does_and_left_to_it(cache, tmp_path):
    folder = download(tmp_path / "hub", "a/b", [1000, 2000])
    (scanned,) = scan_cache_dir(tmp_path / "hub").repos
    (entry,) = cache()["entries"]
    assert (entry["bytes"], entry["models"]) == (scanned.size_on_disk, [scanned.repo_id])
    assert datetime.fromisoformat(entry["last_used"]).timestamp() == int(scanned.last_accessed)
    (folder / "blobs" / "c.incomplete").write_bytes(bytes(500))
    (folder / "blobs" / "outside").symlink_to(sys.executable)
    (folder / "blobs" / "1000").unlink()
    download(tmp_path / "llama cache", "c/d-GGUF", [90])
    report = cache()
    assert (report["version"], report["total_bytes"]) == (1, 2610)
    assert [entry["remove_command"] for entry in report["entries"]] == [
        "hf cache rm model/a/b",
        f"hf cache rm model/c/d-GGUF --cache-dir '{tmp_path}/llama cache'",
    ]
    for target in ("a/b", folder):
        assert "hf cache rm model/a/b" in cache("--remove", target, status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--remove pages kv", "not 'kv'"),
        ("--remove pages models", "hf cache rm"),
        ("--remove", "needs a value"),
        ("rm", "use --remove"),
        ("replies --remove pages", "only narrows the list"),
        ("--remove pages --kv-cache-dir missing", "is not a folder"),
    ],
)
def test_a_mistake_removes_nothing(cache, tmp_path, words, message):
    before = tree(filled(tmp_path / "kv"))
    assert message in cache(*words.split(), status=2)
    assert tree(tmp_path / "kv") == before


def test_a_missing_folder_is_forgotten_only_after_a_long_time(tmp_path):
    old, present, unmounted = (tmp_path / name for name in ("old", "present", "unmounted"))
    register.remember(old)
    filled(present)
    (tmp_path / "cache" / "register" / "half written").write_text("/")
    for entry in (tmp_path / "cache" / "register").iterdir():
        os.utime(entry, (0, 0))
    register.remember(unmounted)
    assert register.remembered() == [present, unmounted]


def test_the_list_finds_the_manuals_folder_and_imports_no_torch(tmp_path):
    pages = filled(tmp_path / "cache" / "leadout") / "leadout-pages"
    os.utime(pages / KEY, (86400, 86400))
    program = "import sys, leadout.cli.main as m; m.main(['cache']); print('torch' in sys.modules)"
    environment = os.environ | {"TZ": "UTC", "HF_HUB_CACHE": str(tmp_path / "hub")}
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment)
    assert f"4.1 kB  1970-01-02 00:00  {pages}\n" in printed
    assert printed.endswith("leadout cache --remove pages replies\nFalse\n")
