"""GGUF targets against the `gguf` package's dequantisers, transformers and llama.cpp."""

import functools
import random
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from leadout.backends.cpu import _native
from leadout.backends.device_memory import DeviceMemory
from leadout.chat.template import ChatTemplate
from leadout.checkpoints.catalog import Catalog
from leadout.checkpoints.gguf.container import read_gguf
from leadout.checkpoints.gguf.names import stored_tensor
from leadout.checkpoints.locate import locate
from leadout.config.engine import EngineOptions
from leadout.errors import CheckpointError
from leadout.loader.estimate import estimate
from leadout.loader.resolve import resolve
from leadout.models.describe import describe_model
from leadout.models.precision import matrices
from leadout.quant.formats import GGML_FORMATS
from leadout.quant.matrices import GgmlMatrix
from support import engines, ggufs, tiny
from support.plans import machine
from support.rig import KERNELS, Rig, worst_error

QUANTIZED = (Type.Q8_0, Type.Q4_0, Type.NVFP4, Type.MXFP4, *ggufs.FACTORS)
# Neighbours such as Q, K and V get different types.
MIXED = (*QUANTIZED, Type.BF16, Type.F16, Type.F32)
FAMILIES = tuple(ggufs.SHAPES)
TOKENS = tiny.random_tokens(3 * tiny.WINDOW)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(
        lambda family: ggufs.convert(tmp_path_factory.mktemp(family), family, MIXED)
    )


def logits(path, backend="reference"):
    dtype = torch.float32 if backend == "reference" else torch.bfloat16
    return Rig(path, backend, cache_dtype=dtype, slots=1).logits(TOKENS)


def judged(path):
    with torch.no_grad():
        return tiny.judge(path.parent)(torch.tensor([TOKENS])).logits[0]


def catalog_of(folder, data, kind):
    path = ggufs.write(folder / "m.gguf", "llama", {}, [("m.weight", data, kind)])
    return Catalog("m", {"m.weight": stored_tensor(read_gguf(path).tensors["m.weight"])})


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        describe_model(locate(str(path)))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_blocks_are_read_as_the_gguf_package_decodes_them(tmp_path, kind):
    generator, shape = np.random.default_rng(0), (1400, 768)  # more than one chunk
    if kind in (Type.Q8_0, Type.Q4_0):
        data = gguf.quantize(generator.standard_normal(shape, np.float32), kind)
    else:
        data = ggufs.random_blocks(kind, shape, generator)
    if kind == Type.NVFP4:
        data[:255, 0] = np.arange(255)
    catalog = catalog_of(tmp_path, data, kind)
    stored, expected = catalog.matrix("m", *shape), torch.from_numpy(gguf.dequantize(data, kind))
    matrix = stored.read()
    assert torch.equal(matrix.dequantize(), expected)
    assert torch.equal(catalog.embedding("m", *shape).read().dequantize(), expected)
    assert matrix.nbytes == stored.memory_bytes == data.nbytes
    widened = matrix.widened() if isinstance(matrix, GgmlMatrix) else matrix
    assert widened.precision == stored.precision
    assert widened.nbytes == GGML_FORMATS[stored.kind].widened_bytes(expected.numel())
    for inputs in (slice(256, 768), slice(96, 384)):
        assert torch.equal(matrix.part(slice(3, 9), inputs).dequantize(), expected[3:9, inputs])


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_on_the_decoded_weights(model, family):
    assert worst_error(logits(model(family)), judged(model(family))) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_match_transformers_in_every_row(tmp_path, family):
    path = ggufs.convert(tmp_path, family, MIXED, every_expert=True)
    expected = judged(path)
    for backend in KERNELS:
        assert worst_error(logits(path, backend), expected) < 0.05


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_computes_the_same_from_these_files(tmp_path, family):
    llama_cpp = pytest.importorskip("llama_cpp", reason="the `peer` extra is not installed")
    path = ggufs.convert(tmp_path, family, [Type.F32], every_expert=True)
    from_file = {"yarn_attn_factor": -1, "yarn_beta_fast": -1, "yarn_beta_slow": -1}
    peer = llama_cpp.Llama(
        str(path), logits_all=True, verbose=False, n_threads_batch=1, **from_file
    )
    peer.eval(TOKENS)
    assert worst_error(logits(path), torch.tensor(peer.scores[: len(TOKENS)])) < 0.005


@pytest.mark.parametrize("family", ["laguna", "granitemoe"])  # the second's head is tied
def test_loaded_weights_take_as_much_as_the_file(tmp_path, monkeypatch, family):
    path, packed, pack = ggufs.convert(tmp_path, family, QUANTIZED), [], _native.pack
    monkeypatch.setattr(_native, "pack", lambda *call: packed.append(pack(*call)) or packed[-1])
    Rig(path, KERNELS[0])
    options = EngineOptions(model=str(path))
    files = resolve(options)
    plan = estimate(options, files, machine(files, DeviceMemory(2**34, 2**34)))
    planned = plan.fixed_parts["weights"]
    # Routers and gates this small are mostly padding.
    loaded = sum(each.data.nbytes for each in packed if each.padded_outputs > 32)
    assert 0.97 * path.stat().st_size < planned < path.stat().st_size
    assert loaded == pytest.approx(planned, rel=0.03)


def test_any_part_of_a_split_file_gives_the_whole(model, tmp_path):
    ggufs.rewrite(model("laguna"), tmp_path / "m.gguf", {}, split_max_tensors=20)
    first, second, third = sorted(tmp_path.glob("m-*-of-00003.gguf"))
    assert torch.equal(logits(second), logits(model("laguna")))
    assert ChatTemplate.load(third).source == tiny.TEMPLATE
    kept = third.rename(tmp_path / "kept.gguf")
    assert f"{third} is missing" in refusal(first)
    assert "is one of 3 parts" in refusal(kept)
    third.write_bytes(second.read_bytes())
    assert "it is not part 3" in refusal(first)


def test_fused_attention_and_a_wider_alignment(tmp_path):
    path = ggufs.convert(tmp_path, "llama", [Type.Q4_K])

    def fuse(tensors):
        parts = {name[11]: array for name, array, _ in tensors if name[:11] == "blk.1.attn_"}
        fused = np.concatenate([parts[name] for name in "qkv"])
        others = [t for t in tensors if t[0][:13] not in {f"blk.1.attn_{n}." for n in "qkv"}]
        return [*others, ("blk.1.attn_qkv.weight", fused, Type.Q4_K)]

    fused = ggufs.rewrite(path, tmp_path / "fused.gguf", {"general.alignment": 4096}, fuse)
    assert torch.equal(logits(fused), logits(path))


@pytest.mark.parametrize("stored", [1.0, 1.2079442])
def test_lagunas_yarn_amplitude_is_applied_once(model, tmp_path, stored):
    changes = {".rope.scaling.yarn_attn_factor": stored}
    path = ggufs.rewrite(model("laguna"), tmp_path / "m.gguf", changes)
    rotary = describe_model(locate(str(path))).layers[0].attention.settings.rotary
    assert rotary.amplitude == pytest.approx(1.2079442)


@pytest.mark.parametrize("pattern", [[True, False, True], 2])
def test_a_window_pattern_is_obeyed(model, tmp_path, pattern):
    changes = {".attention.sliding_window_pattern": pattern}
    path = ggufs.rewrite(model("laguna"), tmp_path / "m.gguf", changes)
    slides = [bool(x.attention.settings.window) for x in describe_model(locate(str(path))).layers]
    assert slides == ([False, True, False] if pattern == 2 else pattern)


def test_an_engine_answers_as_from_the_folder(model, tmp_path):
    changes = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    changes |= {"general.sampling.penalty_repeat": 1.5, "general.sampling.penalty_last_n": 32}
    path = ggufs.rewrite(model("granitemoe"), tmp_path / "m.gguf", changes)
    texts = []
    for source in (model("granitemoe").parent, path):
        engine = engines.start(source, backend="reference", dense_precision="checkpoint")
        texts.append(engines.ask(engine, engines.request(TOKENS, max_tokens=4, temperature=0)).text)
        engine.close()
    assert texts[0] == texts[1]
    assert engine.info.generation_config == {
        "temperature": 0.7,
        "top_k": 20,
        "repeat_penalty": 1.5,
        "repeat_last_n": 32,
        "eos_token_id": [1],
    }
    assert ChatTemplate.load(engine.info.folder).source == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "mamba"}, "'mamba' is not supported in GGUF; the supported"),
        ({".block_count": None}, "among the keys llama.*: the key block_count is missing"),
        ({".block_count": 4}, "lacks the tensor model.layers.3"),
        ({".block_count": 2}, "no use for here, such as blk.2.attn_k"),
        ({".feed_forward_length": 512}, "blk.0.ffn_gate.weight in"),
        ({".expert_count": 8}, "expert_count = 8 is not supported"),
        ({".rope.dimension_count": 32}, "rope.dimension_count = 32 is not supported"),
        ({".rope.scaling.type": "longrope"}, "'longrope' is not supported"),
    ],
)
def test_unsupported_keys(model, tmp_path, changes, message):
    assert message in refusal(ggufs.rewrite(model("llama"), tmp_path / "m.gguf", changes))


def test_other_types_are_refused_by_name(model, tmp_path):
    def retype(tensors):
        others = [("blk.9.a.weight", Type.TQ1_0), ("blk.9.b.weight", Type.IQ1_S)]
        blank = {kind: np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), "u1") for _, kind in others}
        return tensors + [(name, blank[kind], kind) for name, kind in others]

    path = ggufs.rewrite(model("llama"), tmp_path / "m.gguf", {}, retype)
    assert "in IQ1_S and TQ1_0, such as blk.9.a.weight; use a file with only" in refusal(path)
    entry = b"blk.9.b.weight" + struct.pack("<IQQ", 2, 256, 1)
    path.write_bytes(path.read_bytes().replace(entry + b"\x13", entry + b"\x63"))
    assert "TQ1_0 and type 99" in refusal(path)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0, Type.MXFP4, *ggufs.FACTORS], ids=str)
def test_a_scale_that_is_not_finite_is_named(tmp_path, kind):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    data = np.zeros((2, 256 // gguf.GGML_QUANT_SIZES[kind][0] * size), np.uint8)
    start, factors = ggufs.FACTORS.get(kind, (0, [0]))
    data[-1, -size:][0 if kind == Type.MXFP4 else start + 2 * len(factors) - 1] = 0xFF
    with pytest.raises(CheckpointError, match=r"m\.weight in .* not finite"):
        catalog_of(tmp_path, data, kind).matrix("m", 2, 256).read()


def test_files_that_are_not_whole(model, tmp_path):
    data, path = model("llama").read_bytes(), tmp_path / "m.gguf"
    for length in (len(data) - 100, 9000, 30, 5):
        path.write_bytes(data[:length])
        assert f"{path} is truncated: it has {length:,} bytes" in refusal(path)
    for content, message in [
        (b"", "not GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (b"GGUF\1\0\0\0" + data[8:], "version 1"),
        (data[:8] + b"\xff" * 16, "more than 4,194,304 items"),
    ]:
        path.write_bytes(content)
        assert message in refusal(path)
    assert f"name a GGUF file, such as {path}" in refusal(tmp_path)
    for name in ("owner/repo/m.gguf", tmp_path / "absent.gguf"):
        assert "REPOSITORY:FILE" in refusal(name)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_damage_to_a_header_is_refused_or_harmless(model, tmp_path, family):
    data, path, generator = model(family).read_bytes(), tmp_path / "m.gguf", random.Random(0)
    end, refused = read_gguf(model(family)).data_start, 0
    path.write_bytes(data)
    with path.open("r+b", buffering=0) as file:
        for _ in range(200):
            header = bytearray(data[:end])
            header[generator.randrange(end)] = generator.choice([0, 1, 2, 8, 9, 46, 128, 255])
            file.seek(0)
            file.write(header)
            try:
                source = locate(str(path))
                for matrix, _ in list(matrices(describe_model(source)))[:6]:
                    matrix.values.read()
                source.generation_config(), source.tokenizer_config(), source.tokenizer()
            except CheckpointError:
                refused += 1
    assert refused > 80
