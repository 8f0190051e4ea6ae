import functools
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Workers inherit this. With a pool of threads each, they would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_GPU_TESTS = Path(__file__).parent / "backends" / "cuda"


def pytest_addoption(parser):
    cards = 80, 86, 89, 120, 121
    parser.addoption("--emulated-card", type=int, choices=cards, default=121, help="its sm number")
    parser.addoption("--mma-sync", action="store_true", help="as in benchmarks/gpu.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The GPU's tests run on a real one if there is one. Emulation runs only when asked for."""
    asked = "emulated" in config.option.markexpr
    if asked or not torch.cuda.is_available():
        for item in items:
            if item.path.is_relative_to(_GPU_TESTS):
                item.add_marker("emulated")
    if not asked:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("emulated")])
        items[:] = [item for item in items if not item.get_closest_marker("emulated")]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Returns the folder of a family's tiny checkpoint, which tests must not change."""
    from support import tiny

    return functools.cache(
        lambda family="laguna": tiny.write_model(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture(scope="session")
def unrouted_model(tmp_path_factory, tiny_model):
    """The same, with every expert chosen for every row. `test_routing.py` judges the choice."""
    from support import tiny

    return functools.cache(
        lambda family="laguna": tiny.choose_every_expert(
            shutil.copytree(tiny_model(family), tmp_path_factory.mktemp(family) / "unrouted")
        )
    )


@pytest.fixture
def expert_copies(tmp_path, monkeypatch):
    """The folder that copies of experts go to, in place of the user's."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "leadout-experts"


@pytest.fixture(scope="session")
def stored():
    """Files that a release wrote, which tests must not change."""
    return Path(__file__).parent / "stored"


@pytest.fixture(scope="session")
def laguna_data():
    folder = Path(__file__).parents[2] / "shared" / "data" / "laguna"
    if not folder.is_dir():
        pytest.skip("samples of the real Laguna checkpoint are not part of this repository")
    return folder


@pytest.fixture(scope="session")
def tiny_drafters(tmp_path_factory):
    """Drafters for any tiny model, each with its `folder` and its own `logits`."""
    from support import judges

    return {
        "laguna": judges.LagunaDrafter(tmp_path_factory.mktemp("drafter")),
        "generic": judges.GenericDrafter(tmp_path_factory.mktemp("drafter")),
    }


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that goes to the `tokenizers` library."""
    from leadout.checkpoints.tokenizer import Tokenizer

    lengths, encode = [], Tokenizer._encode

    def noting(self, text, *options):
        lengths.append(len(text))
        return encode(self, text, *options)

    monkeypatch.setattr(Tokenizer, "_encode", noting)
    return lengths
