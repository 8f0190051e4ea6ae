"""Dense weights in five and six bits, as the `gguf` package reads them."""

import pytest
import torch
from gguf import GGMLQuantizationType, quants

from leadout.checkpoints.locate import locate
from leadout.models.describe import describe_model
from leadout.models.precision import Conversion, matrices
from leadout.quant.matrices import FloatMatrix
from leadout.quant.scale_search import to_ggml
from support import tiny
from support.rig import BACKENDS, Rig, make_backend, relative_error


def weights(rows, width):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0))


def read_by_gguf(matrix):
    kind = GGMLQuantizationType[matrix.kind.upper()]
    return torch.from_numpy(quants.dequantize(matrix.blocks.numpy(), kind))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("kind", "width"), [("q5_0", 96), ("q5_0", 800), ("q6_k", 768)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_back_end_gives_the_same_bytes(backend, kind, width, dtype):
    """From subnormal weights to the largest, with zeros, ties and outliers."""
    sizes = torch.cat([torch.logspace(-42, 37, 80), torch.logspace(-4, 0, 50)])
    values = weights(len(sizes), width) * sizes[:, None]
    values[-1], values[-2, :32], values[-3, :2], values[-4, 5] = 0, -0.0, torch.tensor([9, -9]), 1e3
    matrix = FloatMatrix(values.to(dtype))
    found = make_backend(backend).converter.to_ggml(matrix, kind)
    assert found.blocks.cpu().equal(to_ggml(matrix, kind).blocks)
    assert found.dequantize().isfinite().all()


@pytest.mark.parametrize("size", [1e-3, 0.02, 300])
@pytest.mark.parametrize(("kind", "run", "bias"), [("q5_0", 32, 16), ("q6_k", 16, 32)])
def test_the_search_beats_plain_rounding_with_exact_scales(kind, run, bias, size):
    values = weights(64, 1024) * size
    runs = values.view(-1, run)
    scales = runs.gather(1, runs.abs().argmax(1, keepdim=True)) / -bias
    plain = (runs / scales).round().clamp(max=bias - 1) * scales
    found = read_by_gguf(to_ggml(FloatMatrix(values), kind))
    assert (found - values).norm() < 0.96 * (plain - runs).norm()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("precision", "tolerance"), [("6bit", 0.05), ("5bit", 0.12)])
def test_a_model_keeps_its_logits_and_its_rows_alone(tmp_path, backend, precision, tolerance):
    folder, tokens = tiny.write_model(tmp_path, "llama", hidden_size=256), tiny.random_tokens(20)
    rig = Rig(folder, backend, conversion=Conversion(dense=precision))
    assert 0.005 < relative_error(rig.logits(tokens), Rig(folder).logits(tokens)) < tolerance
    assert torch.equal(rig.logits(tokens, 1), rig.logits(tokens))


@pytest.mark.parametrize(
    ("precision", "query", "output"), [("6bit", "q6_k", "8bit"), ("5bit", "q5_0", "q5_0")]
)
def test_keys_values_and_odd_widths_keep_8_bits(tmp_path, precision, query, output):
    layout = describe_model(locate(str(tiny.write_model(tmp_path, "llama", hidden_size=256))))
    targets = {
        each: Conversion(dense=precision).target(each, role) for each, role in matrices(layout)
    }
    projections = layout.layers[0].mixer.projections
    assert projections[-1].shape[1] % 256
    assert [targets[each] for each in projections] == [query, "8bit", "8bit", output]
