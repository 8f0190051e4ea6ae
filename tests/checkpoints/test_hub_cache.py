"""A cached model starts whatever the Hub or the network does."""

import shutil
from contextlib import closing

import pytest
from huggingface_hub import constants, snapshot_download

from leadout.checkpoints.locate import locate
from leadout.errors import CheckpointError
from support import mock_hub
from support.engines import ask, request, start
from support.mock_hub import COMMIT

NAME = "tiny/model"
# Its first six digits are those of `COMMIT`.
LATER = COMMIT[:6] + "1" * 34


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny_model):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.folders[NAME] = shutil.copytree(tiny_model(), tmp_path / "model")
        yield hub


@pytest.fixture
def cut(hub, monkeypatch, tmp_path):
    def begin(outage):
        hub.outage = outage
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
        # Older clients cache no list of files, so that even a commit sends Leadout to the Hub.
        for folder in tmp_path.glob("cache/*/trees"):
            shutil.rmtree(folder)

    return begin


@pytest.mark.parametrize("outage", ["offline", "drop", "silent", 200, 401, 404, 503, 511])
def test_every_form_of_revision_resolves_in_every_outage(cut, caplog, outage):
    folder = snapshot_download(NAME, revision=COMMIT)
    snapshot_download(NAME, revision="v1")
    cut(outage)
    for revision in (None, COMMIT, COMMIT[:8], COMMIT[:7].upper(), "v1"):
        caplog.clear()
        source = locate(NAME, revision)
        assert (str(source.folder), source.commit) == (folder, COMMIT)
        assert (COMMIT in caplog.text) == (outage != "offline" or revision is None)


def test_a_model_and_its_drafter_answer_behind_a_portal(hub, cut, tiny_model, tiny_drafters):
    hub.folders["tiny/drafter"] = tiny_drafters["laguna"].folder
    for name in hub.folders:
        snapshot_download(name, revision=COMMIT)
    cut(200)
    wanted = request([5, 6], max_tokens=4, temperature=0)
    drafter = {"model": "tiny/drafter", "revision": COMMIT[:8]}
    with closing(start(NAME, drafter, revision=COMMIT[:8])) as cached:
        assert "dflash" in cached.info.drafters
        with closing(start(tiny_model())) as local:
            assert ask(cached, wanted).ids == ask(local, wanted).ids


def test_a_cached_commit_needs_no_request(hub):
    snapshot_download(NAME, revision=COMMIT)
    hub.requests = 0
    assert locate(NAME, COMMIT[:8]).commit == COMMIT
    assert not hub.requests


def test_a_branch_follows_the_hub_and_falls_back_on_the_weights(hub, cut):
    snapshot_download(NAME)
    hub.commits[NAME] = LATER
    assert locate(NAME).commit == LATER
    cut("offline")
    assert locate(NAME).commit == COMMIT
    assert locate(NAME, "main").commit == LATER


def test_a_portal_that_appears_in_mid_download(hub):
    snapshot_download(NAME)
    hub.commits[NAME], hub.outage, hub.outage_at = LATER, 200, "/tree/"
    assert locate(NAME).commit == COMMIT


def test_a_commit_that_the_hub_has_lost(hub, cut):
    snapshot_download(NAME, revision=COMMIT)
    cut(None)
    hub.folders.clear()
    assert locate(NAME, COMMIT[:8]).commit == COMMIT


@pytest.mark.parametrize("revision", [None, COMMIT[:6], "deadbeef", "main", "../x", "x" * 300])
def test_no_commit_is_guessed(hub, cut, revision):
    for commit in (COMMIT, LATER):
        hub.commits[NAME] = commit
        snapshot_download(NAME, revision=commit)
    cut("offline")
    with pytest.raises(CheckpointError, match=f"HF_HUB_OFFLINE.* holds {COMMIT}, {LATER}; give"):
        locate(NAME, revision)


def test_a_small_file_that_was_left_out_is_fetched_or_named(hub):
    snapshot_download(NAME, revision=COMMIT, ignore_patterns="generation_config.json")
    hub.outage = "drop"
    with pytest.raises(CheckpointError, match=r"generation_config\.json"):
        locate(NAME, COMMIT)
    hub.outage = None
    assert (locate(NAME, COMMIT).folder / "generation_config.json").exists()


def test_a_portal_is_named_when_nothing_is_cached(cut):
    cut(200)
    with pytest.raises(CheckpointError, match="sign in to the network"):
        locate(NAME)
