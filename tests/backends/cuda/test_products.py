"""Products in every coding and tile shape, conversions, and W4A4."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from leadout.backends.coding import Coding
from leadout.backends.cuda import products
from leadout.backends.cuda.sizes import step_bytes
from leadout.backends.cuda.weights import pack
from leadout.backends.reference.ops import round_to_nvfp4
from leadout.quant.formats import KEPT_FORMATS
from leadout.quant.matrices import BlockMatrix, FloatMatrix
from support.gpu_bare import is_installed

E4M3 = torch.float8_e4m3fn
CODINGS = [
    Coding("bf16"),
    Coding("nvfp4", 16, E4M3),
    Coding("8bit", 32, torch.float16),
    Coding("8bit", 16, torch.float32),
    Coding("8bit", 32, torch.float32, offsets=True),
    Coding("int4", 32, torch.float16),
    Coding("int4", 32, torch.float32, offsets=True),
    Coding("fp8", 32),
    Coding("fp8", 160),
]
W4A4 = Coding("nvfp4", 16, E4M3, w4a4=True)


def error(found, expected):
    return float(((found.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max())


@pytest.mark.parametrize("coding", CODINGS, ids=str)
def test_a_linear_matches_the_reference_and_every_shape_gives_the_same_bits(
    cuda, reference, samples, many_rows, coding
):
    matrix, rows = samples.matrix(coding, 100, 160), samples.normal(many_rows, 160)
    linear = cuda.linear(matrix)
    whole = linear(rows.to(cuda.device), 0.5)
    assert error(whole, reference.linear(matrix)(rows, 0.5)) < 0.005
    for count in (1, 20):
        assert torch.equal(linear(rows[-count:].to(cuda.device), 0.5), whole[-count:])


@pytest.mark.parametrize("run", [2, 4])
@pytest.mark.parametrize("coding", [*CODINGS[1:3], CODINGS[5], CODINGS[7], W4A4], ids=str)
def test_each_weight_is_its_own_nearest_bf16_in_either_order_of_lanes(device, samples, coding, run):
    matrix = replace(samples.matrix(coding, 128, 128), scale=1.0)
    out, packed = device.empty(128, 128), pack(matrix, device.place, run)
    identity = torch.eye(128, dtype=torch.bfloat16, device=device.place)
    for rows in torch.arange(128).split(device.card.few_rows if coding.w4a4 else 128):
        products.multiply(device, [products.Product(identity[rows], packed, out[rows[0] :])])
    assert torch.equal(out.T.cpu(), matrix.dequantize().bfloat16().float())


@pytest.mark.skipif(not is_installed("gguf"), reason="gguf is not installed")
@pytest.mark.parametrize("kind", KEPT_FORMATS)
def test_ggml_types_give_the_gguf_packages_weights(cuda, device, samples, many_rows, kind):
    import gguf

    inputs = 512 if KEPT_FORMATS[kind].stored_weights == 256 else 160
    matrix = samples.matrix(Coding(kind), 100, inputs)
    stored_as = gguf.GGMLQuantizationType[kind.upper()]
    weights = torch.from_numpy(gguf.dequantize(matrix.blocks.numpy(), stored_as))
    # An offset is added before the last rounding, at the precision of a code plus 256.
    slack = 1e-4 * weights.abs().max() * KEPT_FORMATS[kind].offsets
    embed, linear = cuda.tied(matrix)
    tokens = torch.tensor([99, 0, 31, 32, 64], dtype=torch.int32)
    looked_up = embed(tokens.to(cuda.device), 2.0).cpu() / 2
    decoded = linear(torch.eye(inputs, device=cuda.device))
    assert torch.equal(looked_up, decoded.T.cpu()[tokens])
    assert ((decoded.T.cpu() - weights).abs() <= (weights.bfloat16() - weights).abs() + slack).all()
    rows = samples.normal(many_rows, inputs).to(cuda.device)
    assert torch.equal(linear(rows[-3:]), linear(rows)[-3:])

    whole = samples.matrix(Coding(kind), 128, 256)
    tiles = pack(whole, device.place, 2).tensors.codes
    assert tiles.nbytes == 128 * 2 * step_bytes(Coding(kind)) <= 1.04 * whole.nbytes


@pytest.mark.parametrize(
    "coding",
    [
        Coding("affine2", 32, torch.float16),
        Coding("affine3", 64, torch.bfloat16, offsets=True),
        Coding("affine4", 64, torch.bfloat16, offsets=True),
        Coding("affine4", 128, torch.bfloat16),
        Coding("affine5", 128, torch.float16, offsets=True),
        Coding("affine6", 32, torch.bfloat16, offsets=True),
        Coding("affine8", 64, torch.float16),
        Coding("fp8", 32, torch.float8_e8m0fnu),
    ],
    ids=str,
)
def test_affine_codes_and_mxfp8_keep_their_weights_and_their_size(
    cuda, device, samples, many_rows, coding
):
    inputs = 256 + coding.block
    matrix = samples.matrix(coding, 100, inputs)
    weights, (embed, linear) = matrix.dequantize(), cuda.tied(matrix)
    tokens = torch.tensor([99, 0, 31, 32, 64], dtype=torch.int32)
    decoded = linear(torch.eye(inputs, device=cuda.device)).T.cpu()
    assert torch.equal(embed(tokens.to(cuda.device), 2.0).cpu() / 2, decoded[tokens])
    assert ((decoded - weights).abs() <= weights.abs() / 256 + 1e-5 * weights.abs().max()).all()
    rows = samples.normal(many_rows, inputs).to(cuda.device)
    assert torch.equal(linear(rows[-3:]), linear(rows)[-3:])

    whole = samples.matrix(coding, 128, 256)
    held = sum(map(len, pack(whole, device.place, 2).parts))
    assert held == 128 * 2 * step_bytes(coding) <= 1.04 * whole.nbytes


def test_nvfp4_is_exact_for_every_code_with_every_scale(cuda):
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8)
    scales = torch.arange(127, dtype=torch.uint8)[:, None].repeat(1, 2).view(E4M3)
    matrix = BlockMatrix("nvfp4", codes.repeat(127, 2), scales, 0.25)
    found = cuda.linear(matrix)(torch.eye(32, device=cuda.device))
    assert torch.equal(found.T.cpu(), matrix.dequantize())


def test_shared_sums_equal_one_programs_sums(device, samples, many_rows):
    matrices = [samples.matrix(coding, 64, 768) for coding in (CODINGS[2], CODINGS[2], CODINGS[0])]
    projections = products.Projections.bind(device, matrices, 2)
    assert (projections.segments, len(projections.launches)) == (3, 2)
    rows = samples.normal(many_rows, 768).bfloat16()
    [whole], parts = projections(rows.to(device.place)), projections(rows[:3].to(device.place))
    assert torch.equal(parts[0] + parts[1] + parts[2], whole[:3])
    for matrix, column in zip(matrices, projections.columns, strict=False):
        assert error(whole[:, column : column + 64], rows.float() @ matrix.dequantize().T) < 0.005
    later = projections.between(1, 2)(rows[:3].to(device.place))
    assert torch.equal(later, parts[..., 128:256])


@pytest.mark.parametrize("rows", [1, 16, 40])
def test_a_product_that_rides_along_keeps_its_bits(device, samples, rows):
    source = samples.normal(rows, 768).to(device.place, torch.bfloat16)
    sizes = [(CODINGS[2], 200), (CODINGS[0], 9)]
    main, rider = (
        products.Projections.bind(device, [samples.matrix(*each, 768)], 2) for each in sizes
    )
    (sums, first), (riders_sums, second) = main.prepare(source), rider.prepare(source)
    products.multiply(device, [*first, *second])
    assert torch.equal(sums, main(source)) and torch.equal(riders_sums, rider(source))


def test_a_card_with_less_shared_memory_than_it_claims_gives_the_same_bits(
    cuda, device, samples, many_rows, monkeypatch, caplog
):
    linear = cuda.linear(samples.matrix(CODINGS[0], 128, 512))
    rows = samples.normal(many_rows, 512).to(cuda.device)
    expected, real = linear(rows), device.card
    monkeypatch.setattr(device, "card", device.card._replace(shared_bytes=2**20))
    monkeypatch.setattr(device, "_has_lacked_shared_memory", False)
    assert torch.equal(linear(rows), expected) and torch.equal(linear(rows), expected)
    has_room = real.shared_bytes > 2**17
    assert caplog.text.count("gives the same results more slowly") == (not has_room)


def test_more_row_tiles_than_share_the_weights(cuda, reference, samples):
    matrix, rows = samples.matrix(CODINGS[0], 130, 32), samples.normal(1100, 32)
    assert error(cuda.linear(matrix)(rows.to(cuda.device)), reference.linear(matrix)(rows)) < 0.005


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_conversions_give_the_references_bytes(cuda, reference, samples, dtype):
    values = samples.normal(24, 256) * torch.logspace(-7, 1, 24)[:, None]
    values[3], values[-1, :16] = 0, torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2)
    matrix = FloatMatrix(values.to(dtype)[:, 32:])
    assert cuda.converter.peak_magnitude(matrix) == reference.converter.peak_magnitude(matrix)
    ties = FloatMatrix(values.to(dtype))
    for found, expected in [
        (cuda.converter.to_int8(matrix), reference.converter.to_int8(matrix)),
        (cuda.converter.to_nvfp4(matrix, 91.3), reference.converter.to_nvfp4(matrix, 91.3)),
        (cuda.converter.to_nvfp4(ties, 64.0), reference.converter.to_nvfp4(ties, 64.0)),
    ]:
        assert (found.precision, found.scale) == (expected.precision, expected.scale)
        assert torch.equal(found.codes.cpu(), expected.codes)
        assert torch.equal(found.block_scales.cpu().float(), expected.block_scales.float())


def test_a_weight_that_is_not_finite_shows_in_the_peak(cuda):
    assert (
        not cuda.converter.peak_magnitude(FloatMatrix(torch.tensor([[1.0, torch.nan]]))) < torch.inf
    )


def test_w4a4_rounds_a_prefills_inputs_as_the_reference_and_leaves_a_rounds(
    cuda, reference, samples, many_rows, fp4_cores
):
    matrix = samples.matrix(W4A4, 100, 160)
    # From blocks that flush to zero up to ones that are clipped.
    rows = (samples.normal(many_rows, 160) * torch.logspace(-6.5, 1.5, 160)).bfloat16().float()
    assert not round_to_nvfp4(rows, matrix.input_scale)[:, :16].any()
    linear = cuda.linear(matrix)
    assert error(linear(rows.to(cuda.device), 2.0), reference.linear(matrix)(rows, 2.0)) < 1e-4
    plain = reference.linear(replace(matrix, input_scale=None))
    assert error(linear(rows[:9].to(cuda.device)), plain(rows[:9])) < 1e-4
