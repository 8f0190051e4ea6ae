import functools
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Triton reads its switch when it is first imported, which transformers does too.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Workers inherit this. With a pool of threads each, they would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Returns the folder of a family's tiny checkpoint, which tests must not change."""
    import tiny

    return functools.cache(
        lambda family="laguna": tiny.write_model(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture(scope="session")
def laguna_data():
    folder = Path(__file__).parents[2] / "shared" / "data" / "laguna"
    if not folder.is_dir():
        pytest.skip("samples of the real Laguna checkpoint are not part of this repository")
    return folder


@pytest.fixture(scope="session")
def tiny_drafters(tmp_path_factory):
    """Drafters for any tiny model, each with its `folder` and its own `logits`."""
    import judges

    return {
        "laguna": judges.LagunaDrafter(tmp_path_factory.mktemp("drafter")),
        "generic": judges.GenericDrafter(tmp_path_factory.mktemp("drafter")),
    }
