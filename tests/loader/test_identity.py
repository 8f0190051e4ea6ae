"""What is kept on disk outlasts every change to Leadout that cannot change its bits."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from leadout.backends.device_memory import DeviceMemory
from leadout.config.engine import EngineOptions
from leadout.loader import identity
from leadout.loader.estimate import estimate
from leadout.loader.resolve import resolve
from support import plans

STATEMENT = "\nADDED = 1\n"


@pytest.fixture(scope="module")
def changes(tiny_model, tmp_path_factory):
    """Whether an edit of one module changes the identity of the pages, and of the experts' copy."""
    source, root = Path(identity.__file__).parents[1], tmp_path_factory.mktemp("code") / "leadout"
    shutil.copytree(source, root, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    files = resolve(options := EngineOptions(model=str(tiny_model())))
    plan = estimate(options, files, plans.machine(files, DeviceMemory(2**34, 2**34)))

    def names():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(identity, "__file__", str(root / "loader" / "identity.py"))
            backend = SimpleNamespace(arithmetic="")
            return identity.pages_identity(plan, backend), identity.experts_identity(plan, backend)

    before = names()

    def changed(module, edit):
        text = (path := root / module).read_text()
        path.write_text(edit(text))
        after = names()
        path.write_text(text)
        return tuple(old != new for old, new in zip(before, after, strict=True))

    return changed


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("backends/mlx/attention.py", (False, False)),
        ("checkpoints/hub.py", (False, False)),
        ("distributed/group.py", (False, False)),
        ("models/rotary.py", (True, False)),
        ("backends/cpu/packing.py", (True, True)),
        ("checkpoints/gguf/matrices.py", (True, True)),
    ],
)
def test_only_code_that_decides_the_bits_counts(changes, module, expected):
    assert changes(module, lambda text: text + STATEMENT) == expected


def test_comments_and_docstrings_do_not_count(changes):
    def reword(text):
        return "# A comment.\n\n" + text.replace('"""The ', '"""Some other words. The ')

    assert changes("models/binding.py", reword) == (False, False)
