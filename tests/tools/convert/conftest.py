import json

import pytest

from leadout.cli.main import main

WORDS = "the quick brown fox, 42 faded cafés and a bad decade; def f(x): return x + 1\n"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(capsys):
    """What a command prints with --json. Its log is left in `report.log`."""

    def run(*words):
        capsys.readouterr()
        status = main([*map(str, words), "--json"])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        run.log = printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture
def refusal(capsys):
    """The one line with which a command fails."""

    def run(*words):
        capsys.readouterr()
        status = main([*map(str, words)])
        printed = capsys.readouterr()
        assert status and not printed.out and "This is a bug" not in printed.err, printed.err
        return printed.err.splitlines()[-1]

    return run


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("".join(f"{n * n} {WORDS[n:]}" for n in range(16)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    """A tiny Laguna with experts in layers 1 to 4, whose projections straddle its files."""
    from support import tiny

    return tiny.write_model(
        tmp_path_factory.mktemp("sharded"),
        shard_size="150KB",
        num_hidden_layers=5,
        layer_types=["full_attention"] + ["sliding_attention"] * 4,
        num_attention_heads_per_layer=[4, 6, 6, 6, 6],
    )
