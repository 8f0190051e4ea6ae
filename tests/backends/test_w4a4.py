"""The reference's 4-bit activations, judged by compressed-tensors."""

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from leadout.backends.reference.ops import round_to_nvfp4


def test_inputs_are_rounded_as_compressed_tensors_rounds_them():
    generator, scale = torch.Generator().manual_seed(0), torch.tensor([300.0])
    # The last blocks pass the calibrated peak, which is about 9.
    rows = torch.randn(1, 200, 256, generator=generator) * torch.logspace(-2, 1.2, 256)
    rows[0, 0, :16] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5] * 2) * 64 / 300
    settings = preset_name_to_scheme("NVFP4", ["Linear"]).input_activations
    steps, zeros = compute_dynamic_scales_and_zp(rows, settings, None, scale)
    expected = fake_quantize(rows, steps, zeros, settings, global_scale=scale)
    torch.testing.assert_close(round_to_nvfp4(rows, 300.0).float(), expected, rtol=1e-6, atol=0)
