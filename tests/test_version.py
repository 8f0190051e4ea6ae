"""The number and the commit, and what an installed wheel holds."""

import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import leadout
from leadout.version import VERSION, checked_out

PROJECT = Path(__file__).parents[1]
SOURCE, INSTALLED = PROJECT / "src" / "leadout", Path(leadout.__file__).parent


def git(folder, *words):
    who = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *who, *words], cwd=folder, text=True).strip()


def recorded_by_a_build(root):
    script = root / "src" / "leadout" / "version.py"
    return subprocess.check_output([sys.executable, "-I", script], text=True).strip()


def copy_of_the_source(root):
    (root / "src" / "leadout").mkdir(parents=True)
    shutil.copy(SOURCE / "version.py", root / "src" / "leadout")
    return root


@pytest.fixture
def clone(tmp_path):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    copy_of_the_source(tmp_path)
    for words in ("init -q", "add .", "commit -qm first", "tag -am tag v9"):
        git(tmp_path, *words.split())
    return tmp_path


def test_the_changelog_begins_with_this_release():
    assert re.search(r"^## (\S+)", (PROJECT / "CHANGELOG.md").read_text(), re.M)[1] == VERSION


def test_a_clone_gives_its_commit_and_says_when_it_has_changes(clone):
    head = git(clone, "rev-parse", "HEAD")[:12]
    (clone / "untracked").touch()
    assert recorded_by_a_build(clone) == head
    git(clone, "add", "untracked")
    assert recorded_by_a_build(clone) == f"{head}-dirty"


def test_a_copy_inside_another_repository_has_no_commit(clone):
    copy = copy_of_the_source(clone / "vendored")
    assert recorded_by_a_build(copy) == ""
    (copy / ".git").mkdir()
    assert recorded_by_a_build(copy) == ""


@pytest.mark.parametrize("recorded", ["0123456789ab", ""])
def test_a_wheel_gives_what_its_build_recorded_wherever_it_lies(clone, recorded):
    (clone / "src" / "leadout" / "commit.txt").write_text(f"{recorded}\n")
    assert recorded_by_a_build(clone) == recorded


def test_a_machine_without_git_has_no_commit(clone, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert checked_out(clone) is None


@pytest.mark.skipif(INSTALLED.resolve() == SOURCE.resolve(), reason="this install is editable")
def test_the_wheel_holds_the_source_the_kernels_and_the_commit_and_nothing_else():
    def names(paths):
        made = re.compile(r".*(\.pyc|\.so|/_native\.pyi|\.DS_Store)")
        return {str(path) for path in paths if not made.fullmatch(str(path))}

    held = [path for path in metadata.files("leadout") if not path.parts[0].endswith(".dist-info")]
    source = (path.relative_to(SOURCE.parent) for path in SOURCE.rglob("*") if path.is_file())
    in_packages = (path for path in held if path.parts[0] != "..")  # the rest is the program
    assert names(in_packages) == names(source) | {"leadout/commit.txt"}
    assert sum(path.match("leadout/backends/cpu/_native.*.so") for path in held) == 1
    assert metadata.version("leadout") == VERSION
