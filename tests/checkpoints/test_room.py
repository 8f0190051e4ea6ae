"""No weight is downloaded unless all that a start writes fits the disk, and `fit` says the same."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from leadout.checkpoints.locate import locate
from leadout.checkpoints.room import Download, bytes_beside
from leadout.cli.main import main
from leadout.errors import OptionError
from support import mock_hub
from support.engines import start

NAME, DRAFTER = "tiny/model", {"model": "tiny/drafter"}


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny_model, tiny_drafters):
    with mock_hub.serving(monkeypatch, tmp_path / "hub") as hub:
        hub.folders = {NAME: tiny_model(), "tiny/drafter": tiny_drafters["laguna"].folder}
        yield hub


@pytest.fixture
def sizes(hub):
    return [(folder / "model.safetensors").stat().st_size for folder in hub.folders.values()]


@pytest.fixture
def fit(capsys):
    def planned(*words):
        status = main(["fit", NAME, "--backend", "cpu", "--json", *map(str, words)])
        plan = json.loads(capsys.readouterr().out)
        assert status == (not plan["fits"])
        return plan

    return planned


def test_the_model_and_its_drafter_must_fit_together(hub, sizes, fit, free_disk):
    free_disk(sum(sizes) - 1)
    with pytest.raises(OptionError, match=r"download needs .* fits without the drafter") as caught:
        start(NAME, DRAFTER)
    plan = fit("--speculative-config", json.dumps(DRAFTER))
    assert (plan["refusal"], plan["download_bytes"]) == (str(caught.value), sum(sizes))
    assert not hub.downloads
    free_disk(sum(sizes))
    assert fit("--speculative-config", json.dumps(DRAFTER))["fits"]


def test_another_machine_has_another_disk(hub, fit, free_disk, sizes):
    free_disk(sizes[0] - 1)
    assert fit("--memory", "16GiB")["fits"] and not fit()["fits"]


def test_what_an_earlier_commit_brought_needs_no_room(hub, free_disk):
    locate(NAME).fetch_weights()
    hub.commits[NAME] = "1" * 40
    free_disk(0)
    with closing(start(NAME)):
        assert hub.downloads == [NAME]


def test_the_copy_of_the_experts_must_fit_beside_the_download(
    hub, sizes, fit, free_disk, expert_copies
):
    flags = "--expert-memory-bytes", 100_000
    needed = sizes[0] + fit(*flags)["placement"]["slow_bytes"]
    free_disk(needed - 1)
    with pytest.raises(OptionError, match=r"routed experts need .* after the download"):
        start(NAME, backend="cpu", expert_memory_bytes=flags[1])
    assert not fit(*flags)["fits"] and not hub.downloads
    free_disk(needed)
    assert fit(*flags)["fits"]


def test_a_conversion_must_fit_beside_the_download(hub, sizes, free_disk, tmp_path, capsys):
    free_disk(sizes[0])
    assert main(["quantize", NAME, str(tmp_path / "out")]) != 0
    assert "0.00 GB free after the download" in capsys.readouterr().err


@pytest.mark.skipif(not Path("/dev").is_mount(), reason="it needs a second file system")
def test_a_download_to_another_disk_takes_no_room_here(tmp_path):
    downloads = [Download(tmp_path / "a/b", 1), Download(Path("/dev"), 2), Download(tmp_path, 4)]
    assert bytes_beside(tmp_path / "c", downloads) == 5
