import json
import shutil

import pytest

from leadout.cli.main import main


@pytest.fixture
def examine(capsys):
    def run(*words):
        capsys.readouterr()
        status = main(["doctor", "--json", *map(str, words)])
        printed = capsys.readouterr()
        assert printed.out, printed.err
        report = json.loads(printed.out)
        assert status == any(found["severity"] == "fault" for found in report["findings"])
        assert all(found["problem"] and found["remedy"] for found in report["findings"])
        return report

    return run


@pytest.fixture
def findings(examine):
    """Each as a line, such as `fault model index: problem. remedy`."""
    line = "{severity} {subject} {code}: {problem}. {remedy}"
    return lambda *words: [line.format(**found) for found in examine(*words)["findings"]]


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.fixture
def drafter(tiny_drafters, tmp_path):
    return shutil.copytree(tiny_drafters["laguna"].folder, tmp_path / "drafter")
