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
_ON_REQUEST = "emulated", "soak", "clients"


def pytest_addoption(parser):
    cards = 80, 86, 89, 120, 121
    parser.addoption("--emulated-card", type=int, choices=cards, default=121, help="its sm number")
    parser.addoption("--mma-sync", action="store_true", help="as in the gpu benchmark")
    parser.addoption("--chat-template", type=Path, help="for the agents, with Laguna's markup")
    parser.addoption("--frameworks", type=Path, help="a venv that also holds their node_modules")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The GPU's tests run on a real one if there is one. Some markers run only when asked for."""
    unasked = {marker for marker in _ON_REQUEST if marker not in config.option.markexpr}
    if "emulated" not in unasked or not torch.cuda.is_available():
        for item in items:
            if item.path.is_relative_to(_GPU_TESTS):
                item.add_marker("emulated")
    left_out = {item: any(map(item.get_closest_marker, unasked)) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if left_out[item]])
    items[:] = [item for item in items if not left_out[item]]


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


@pytest.fixture(scope="session", autouse=True)
def _own_register(tmp_path_factory):
    """The tests' folders stay out of the user's `leadout cache`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("leadout.cache.disk.register._FOLDER", tmp_path_factory.mktemp("register"))
        yield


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
def qwen_data(laguna_data):
    return laguna_data.with_name("qwen35")


@pytest.fixture(scope="session")
def trained_mtp(tmp_path_factory):
    """The folder of a tiny recurrent model that has learnt a language, and its head as a judge."""
    from support import mtp

    head = mtp.trained_head()
    return head.save(tmp_path_factory.mktemp("mtp")), head


@pytest.fixture(scope="session")
def tiny_drafters(tmp_path_factory):
    """Drafters for any tiny model, each with its `folder` and its own `logits`."""
    from support import judges

    return {
        "laguna": judges.LagunaDrafter(tmp_path_factory.mktemp("drafter")),
        "generic": judges.GenericDrafter(tmp_path_factory.mktemp("drafter")),
        "dflash2": judges.SecondDrafter(tmp_path_factory.mktemp("drafter")),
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
