"""Whole runs. Their clock ticks when it is read, so a slow machine trains just as far."""

import copy
import itertools
import json
from contextlib import closing

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from safetensors.torch import load_file

from leadout.cli.main import main
from leadout.config.engine import EngineOptions
from leadout.errors import OptionError
from leadout.speculation.fingerprint import FINGERPRINT_KEY
from leadout.tools.train import trainer
from leadout.tools.train.prompts import PromptFile
from leadout.tools.train.run import TrainingSettings, train_drafter
from leadout.tools.train.verdict import verdict
from support import language, tiny
from support.engines import ask, request, start

REPLY = 64


class Killed(BaseException):
    pass


def train(model, prompts, folder, ticks, *, killed_at=None, **changes):
    counter = itertools.count()

    def clock():
        if (now := next(counter)) == killed_at:
            raise Killed
        return now

    options = EngineOptions(model=str(model), threads=1, max_num_seqs=1)
    settings = TrainingSettings(minutes=ticks / 60, **{"max_tokens": REPLY} | changes)
    return train_drafter(options, PromptFile.read(prompts), folder, settings, clock=clock)[
        "results"
    ]


def served(model, drafter, prompts, length=REPLY):
    """Tokens a round, with the drafter as it is served by default."""
    requests = [request(prompt, temperature=0, max_tokens=length) for prompt in prompts]
    with closing(start(model, {"model": str(drafter), "adaptive": False})) as engine:
        replies = [ask(engine, each) for each in requests]
    with closing(start(model)) as engine:
        assert replies[0].ids == ask(engine, requests[0]).ids
    return sum(len(each.ids) - 1 for each in replies) / sum(len(e.updates) - 1 for e in replies)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Matrices this small gain nothing from more, and lose much on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def speaker():
    return language.speaker()


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    lengths = [5 + i % 23 if i % 10 else 590 for i in range(1, 101)]
    lines = (json.dumps({"prompt": language.sentence(-i, n)}) for i, n in enumerate(lengths))
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def pair(speaker, prompts, tmp_path_factory):
    model = language.save(speaker, tmp_path_factory.mktemp("model"))
    folder = tmp_path_factory.mktemp("drafter")
    return model, folder, train(model, prompts, folder, 700, block_size=6)


def test_a_trained_drafter_is_served_as_it_was_measured(pair, prompts, caplog):
    model, drafter, results = pair
    lines = prompts.read_text().split("\n")
    held_out = [json.loads(lines[line - 1])["prompt"] for line in results["held_out_lines"]]
    assert served(model, drafter, held_out) == pytest.approx(results["tokens_per_round"], rel=0.05)
    # Within the windows, and past them.
    rates = [
        served(model, drafter, [language.sentence(seed, length) for seed in range(6)])
        for length in (12, 100, 600)
    ]
    assert min(rates) >= max(3, 0.85 * max(rates))
    assert "other weights" not in caplog.text
    assert {path.name for path in drafter.iterdir()} == {
        "config.json",
        "model.safetensors",
        "leadout_provenance.json",
    }


@pytest.mark.parametrize(("kind", "tolerance"), [("bf16", 0), ("q8_0", 0.02)])
def test_it_is_as_good_in_gguf(pair, tmp_path, kind, tolerance):
    model, drafter, _ = pair
    words = drafter, tmp_path / "drafter.gguf", "--target", model, "--type", kind
    assert main(["gguf", "export", *map(str, words)]) == 0
    tests = [language.sentence(seed, 30) for seed in range(12)]
    expected = served(model, drafter, tests)
    assert served(model, tmp_path / "drafter.gguf", tests) == pytest.approx(expected, rel=tolerance)


def test_a_rotated_target_is_noticed_and_adapted_to(pair, speaker, prompts, tmp_path, caplog):
    model, drafter, _ = pair
    rotated = language.save(language.rotate(copy.deepcopy(speaker)), tmp_path / "rotated")
    tests = [language.sentence(seed, 30) for seed in range(6)]
    tokens = torch.tensor(tests)
    assert torch.allclose(tiny.judge(rotated)(tokens).logits, speaker(tokens).logits, atol=1e-3)

    assert served(rotated, drafter, tests) < 1.3
    assert "acceptance has collapsed" in caplog.text
    assert "the embedding is another" in caplog.text
    caplog.clear()

    results = train(rotated, prompts, tmp_path / "adapted", 700, start=str(drafter))
    assert results["tokens_per_round_before"] < 1.3
    assert served(rotated, tmp_path / "adapted", tests) >= 0.9 * served(model, drafter, tests)
    assert "other weights" not in caplog.text


def test_dflash2_starts_where_a_dflash_drafter_stands_and_is_served_as_measured(
    speaker, prompts, tmp_path
):
    """The first is trained so briefly that the second has much to gain."""
    model, first, second = (
        language.save(speaker, tmp_path / "model"),
        tmp_path / "1",
        tmp_path / "2",
    )
    before = train(model, prompts, first, 60, block_size=6, max_tokens=24, architecture="dflash")
    options = {"start": str(first), "architecture": "dflash2", "max_tokens": 24}
    results = train(model, prompts, second, 250, **options)
    assert results["tokens_per_round_before"] == pytest.approx(before["tokens_per_round"], rel=0.03)
    assert results["tokens_per_round"] > 1.3 * before["tokens_per_round"]
    lines = prompts.read_text().split("\n")
    held_out = [json.loads(lines[line - 1])["prompt"] for line in results["held_out_lines"]]
    found = served(model, second, held_out, 24)
    assert found == pytest.approx(results["tokens_per_round"], rel=0.05)
    assert "times as fast" in " ".join(verdict("out", results))
    with pytest.raises(OptionError, match="is a DFlash2 drafter"):
        train(model, prompts, tmp_path / "3", 14, start=str(second), architecture="dflash")


@pytest.fixture
def harmful_training(monkeypatch):
    def spoil(self, until, least):
        for parameter in self._student.parameters:
            parameter.data.zero_()

    monkeypatch.setattr(trainer.Trainer, "train", spoil)


def test_an_adaptation_that_is_worse_than_its_start_is_not_kept(
    pair, prompts, tmp_path, harmful_training
):
    model, drafter, _ = pair
    results = train(model, prompts, tmp_path / "out", 14, start=str(drafter))
    kept, started = (load_file(each / "model.safetensors") for each in (tmp_path / "out", drafter))
    assert kept.keys() == started.keys() and all(kept[k].equal(started[k]) for k in kept)
    assert results["tokens_per_round"] == results["tokens_per_round_before"] > 3
    assert results["tokens_per_round_trained"] < 1.25
    said = " ".join(verdict("out", results))
    assert "weights that it started from" in said and "Serve it" in said


def test_a_useless_start_that_is_kept_gets_no_fingerprint(
    tiny_model, tiny_drafters, prompts, tmp_path, monkeypatch
):
    monkeypatch.setattr(trainer.Trainer, "train", lambda *_, **__: None)
    drafter = str(tiny_drafters["laguna"].folder)
    results = train(tiny_model(), prompts, tmp_path / "out", 14, start=drafter, max_tokens=8)
    assert results["kept_start"] and results["too_weak"]
    assert FINGERPRINT_KEY not in json.loads((tmp_path / "out" / "config.json").read_text())


def test_a_weak_drafter_is_called_weak_by_the_trainer_and_the_server(
    tiny_model, tmp_path, capsys, caplog, harmful_training
):
    (tmp_path / "prompts.txt").write_text(f"Hello.\n{'x' * 99}\nWho are you?\n")
    words = [tiny_model(), tmp_path / "out", "--prompts", tmp_path / "prompts.txt"]
    words += ["--minutes", 0.001, "--max-tokens", 8, "--threads", 1, "--max-model-len", 64]
    assert main(["train-drafter", *map(str, words)]) == 0
    said = capsys.readouterr().out
    assert "too weak" in said and "Serve it" not in said and "were skipped: 1" in said
    with closing(start(tiny_model(), {"model": str(tmp_path / "out")})) as engine:
        ask(engine, request([5, 6, 7], temperature=0, max_tokens=100, ignore_eos=True))
        warning = engine.stats().drafter_warning
    assert "too weak" in warning and "other weights" not in caplog.text


@pytest.mark.parametrize(
    ("rate", "before", "advice"),
    [(1.07, None, "too weak"), (1.3, 1.1, "Serve it"), (1.5, 2.0, "keep that one")],
)
def test_a_finished_folder_is_judged_by_its_figures(stored, rate, before, advice):
    results = json.loads((stored / "drafter" / "leadout_provenance.json").read_text())["results"]
    results |= {"tokens_per_round": rate, "tokens_per_round_before": before}
    assert advice in list(verdict("out", results))[-1]


def test_a_killed_run_resumes(tiny_model, prompts, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(trainer, "_SAVE_SECONDS", 5)
    model, folder, changes = tiny_model("llama"), tmp_path / "out", {"draft_vocab_size": 64}
    with pytest.raises(Killed):
        train(model, prompts, folder, 80, killed_at=12, **changes)
    written = {path: path.stat().st_mtime_ns for path in folder.glob("*/[0-9]*")}
    with pytest.raises(OptionError, match="other settings"):
        train(model, prompts, folder, 80, layers=2, **changes)
    with pytest.raises(Killed):
        train(model, prompts, folder, 80, killed_at=60, **changes)
    assert written
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert not (folder / "config.json").exists()

    caplog.clear()
    results = train(model, prompts, folder, 80, **changes)
    assert "Resuming at step" in caplog.text
    assert caplog.text.count("Running on") == 1  # for the speed-up alone
    assert results["minutes"] == pytest.approx(80 / 60, rel=0.1)
    assert train(model, prompts, folder, 80, **changes) == results
    assert served(model, folder, [[5, 6, 7]]) >= 1


def test_a_slow_start_still_leaves_time_to_train(tiny_model, prompts, tmp_path, caplog):
    results = train(tiny_model("llama"), prompts, tmp_path / "out", 14)
    assert "exceeds --minutes" in caplog.text
    assert results["steps"] > 1


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ([], DFlash2DraftModel),
        (["--architecture", "dflash"], DFlashDraftModel),
        (["--layers", "3"], DFlash2DraftModel),
    ],
)
def test_the_command_writes_what_the_dflash_package_loads(
    tiny_model, tmp_path, capsys, flags, kind
):
    (tmp_path / "prompts.txt").write_text("Hello.\nWho are you?\n")
    words = [tiny_model("qwen3"), tmp_path / "out", "--prompts", tmp_path / "prompts.txt"]
    words += ["--minutes", 0.001, "--max-tokens", 8, "--threads", 1, "--json", *flags]
    assert main(["train-drafter", *map(str, words)]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["results"]["steps"] >= 1 and record["results"]["speed_up"] > 0
    assert record == json.loads((tmp_path / "out" / "leadout_provenance.json").read_text())
    _, report = kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
