import json

import pytest

from leadout.cli.main import main


@pytest.fixture(autouse=True)
def _own_folder_and_no_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def dry_run(capsys):
    """The settings that `leadout serve` resolves from these words."""

    def run(*words):
        status = main(["serve", "--dry-run", "--json", *map(str, words)])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture
def refusal(capsys):
    """The one line with which `leadout serve` refuses these words."""

    def run(*words):
        status = main(["serve", "--dry-run", *map(str, words)])
        printed = capsys.readouterr()
        assert (status, printed.out) == (2, ""), printed.err
        return printed.err.splitlines()[-1]

    return run
