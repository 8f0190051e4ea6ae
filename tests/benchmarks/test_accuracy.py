import pytest
import torch

from benchmarks.accuracy import formats
from support.harness import granite_folder
from support.rig import KERNELS, mean_kl

pytestmark = pytest.mark.real_model


@torch.inference_mode()
def test_the_kernels_stay_close_to_the_reference():
    folder = granite_folder()
    texts = [tokens[:150] for tokens in formats.sample_texts(folder)]
    found, expected = (
        formats.logits_of(folder, texts, backend, formats.NVFP4)
        for backend in (KERNELS[0], "reference")
    )
    assert mean_kl(found, expected) < 0.01
