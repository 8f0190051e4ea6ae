"""What tensor parallelism and training will rely on."""

from dataclasses import replace

import pytest
import torch

from leadout.backends.interface import Mlp, Norm
from leadout.checkpoints.locate import locate
from leadout.errors import OptionError
from leadout.models.describe import describe_model
from leadout.models.precision import Conversion
from leadout.models.shard import Shard
from leadout.quant.matrices import BlockMatrix, FloatMatrix
from support.rig import KERNELS, make_backend, make_binder, relative_error

SPANS = torch.tensor([[0, 50, 0, 0]], dtype=torch.int32)
HIDDEN = torch.randn(50, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def layout(tiny_model):
    return describe_model(locate(str(tiny_model())))


@pytest.mark.parametrize("backend", ["reference", KERNELS[0]])
def test_the_shards_of_a_layer_add_up_to_it(layout, backend):
    layer, conversion = layout.layers[1], Conversion("nvfp4", "8bit")
    whole = make_binder(make_backend(backend), [layer], torch.bfloat16, 64, conversion=conversion)

    def added(shard):
        binder = replace(whole, shard=shard)
        blocks = binder.attention(layer.attention, 1.0), binder.feed_forward(layer, "dense", 1.0)
        return torch.stack([block(HIDDEN.clone(), SPANS) - HIDDEN for block in blocks])

    assert relative_error(added(Shard(0, 2)) + added(Shard(1, 2)), added(Shard())) < 1e-5
    with pytest.raises(OptionError, match="3 ranks"):
        added(Shard(0, 3))


def test_fp8_with_a_scale_for_each_row_can_be_shared():
    codes = torch.randn(128, 128).to(torch.float8_e4m3fn)
    matrix = BlockMatrix("fp8", codes, torch.rand(128, 1))
    halves = [Shard(rank, 2).of_mlp(Mlp(matrix, matrix, matrix)) for rank in range(2)]
    assert torch.equal(torch.cat([h.down.dequantize() for h in halves], 1), matrix.dequantize())


def test_gradients_flow_through_the_reference(layout):
    backend, layer = make_backend("reference"), layout.layers[1]
    attention = make_binder(backend, [layer], torch.float32, 64).attention(layer.attention, 1.0)

    def loss(hidden, weight):
        mlp = Mlp(*[FloatMatrix(weight)] * 3)
        block = backend.feed_forward(Norm(torch.ones(64), 1e-6), None, mlp, 1.0)
        return block(attention(hidden, SPANS), SPANS)[-1].sum()

    inputs = HIDDEN.clone().requires_grad_(), (HIDDEN.T @ HIDDEN / 100).requires_grad_()
    gradients = torch.autograd.grad(loss(*inputs), inputs)
    # A step along the gradient of an earlier row and of the weight changes the loss as it predicts.
    steps = gradients[0] * (torch.arange(50) == 45)[:, None] * 1e-2, gradients[1] * 1e-5
    up, down = (loss(inputs[0] + s * steps[0], inputs[1] + s * steps[1]).item() for s in (1, -1))
    predicted = sum((g * step).sum().item() for g, step in zip(gradients, steps, strict=True))
    assert steps[0].abs().max() > 0
    assert (up - down) / 2 == pytest.approx(predicted, rel=0.01)
