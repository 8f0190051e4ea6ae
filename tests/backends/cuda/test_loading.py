"""How weights get from their files to the GPU."""

from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

pytest.importorskip("triton")

from leadout.backends import transfers
from leadout.backends.device_memory import DeviceMemory, release_gpu_memory
from leadout.checkpoints.locate import locate
from leadout.checkpoints.safetensors.headers import read_headers
from leadout.checkpoints.stored import StoredMatrix
from leadout.errors import CheckpointError, LeadoutError, OptionError
from leadout.models.decoder import Decoder
from leadout.models.describe import describe_model
from leadout.models.precision import Conversion, matrices
from leadout.quant.matrices import FloatMatrix
from support import engines, tiny
from support.rig import FP8, make_binder

start = partial(engines.start, backend="cuda", threads=None, max_model_len=64)


@pytest.mark.emulated
@pytest.mark.parametrize("conversion", [Conversion(), Conversion("nvfp4", "8bit")])
def test_each_matrix_goes_up_once_from_pinned_memory_and_no_file_is_mapped(
    gpu, cuda, tiny_model, monkeypatch, conversion
):
    layout = describe_model(locate(str(tiny_model())))
    binder = make_binder(cuda, layout.layers, FP8, 64, conversion=conversion)
    monkeypatch.setattr("leadout.checkpoints.tensors._SMALLEST_MAPPING", 1024)
    monkeypatch.setattr("leadout.checkpoints.tensors.map_range", None)
    monkeypatch.setattr(gpu.memory, "uploads", uploads := {"pinned": [], "pageable": []})
    Decoder(layout, binder)
    assert sum(uploads["pinned"]) == sum(matrix.nbytes for matrix, _ in matrices(layout))
    assert max(uploads["pageable"]) <= 4 * layout.hidden_size  # a norm


def test_a_large_matrix_passes_in_pieces_while_the_host_goes_on(gpu, cuda, monkeypatch):
    monkeypatch.setattr(transfers, "PINNED_PIECE_BYTES", 1000)
    values = torch.randn(50, 200)[:, ::2]
    waits = gpu and len(gpu.stream.waits)
    uploaded = transfers.Uploader(cuda.device)(FloatMatrix(values))
    if gpu:  # it waits only for the piece before the one that is under way
        assert len(gpu.stream.waits) - waits == 19 and not gpu.stream.is_idle
    assert uploaded.values.is_cuda and torch.equal(uploaded.values.cpu(), values)


def test_a_file_that_is_cut_short_while_it_is_read_ahead(cuda, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({f"m{index}": torch.ones(64, 64) for index in range(9)}, path)
    stored = [StoredMatrix(tensor) for tensor in read_headers(tmp_path).values()]
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(CheckpointError, match=r"cannot read m8 from .*: the file ends early"):
        list(make_binder(cuda, [], FP8, 64)._fetch(stored))


@pytest.mark.emulated
@pytest.mark.parametrize("room", [10_000, 200_000])
def test_running_out_of_memory_names_a_remedy(gpu, tiny_model, monkeypatch, room):
    """In the self-check's first kernel, and later. Another program took what the plan saw."""
    plenty = DeviceMemory(2**35, 2**35, "gpu")
    monkeypatch.setattr("leadout.backends.select.device_memory", lambda *arguments: plenty)
    monkeypatch.setattr(gpu.memory, "capacity", gpu.memory.used + room)
    with pytest.raises(LeadoutError, match=r"^the GPU ran out of memory; stop other programs"):
        start(tiny_model())


@pytest.mark.parametrize("kind", ["unified", "gpu"])
def test_unified_memory_is_freed_before_a_weight_is_read(tiny_model, monkeypatch, kind):
    memory, asked = DeviceMemory(2**35, 2**35, kind), []
    monkeypatch.setattr("leadout.backends.select.device_memory", lambda *arguments: memory)
    monkeypatch.setattr("leadout.loader.binding.make_room", lambda *call: asked.append(call))
    monkeypatch.setattr("leadout.loader.binding.Binder", lambda **fields: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        start(tiny_model())
    weights = tiny_model() / "model.safetensors"
    assert [files for _, files in asked] == [{weights}] * (kind == "unified")
    assert all(size > 2**30 + weights.stat().st_size for size, _ in asked)


@pytest.fixture
def no_download(monkeypatch):
    """The plan is announced just before the weights are fetched."""
    monkeypatch.setattr("leadout.loader.load.announce", lambda plan: pytest.fail("too late"))


def test_a_head_that_the_kernels_cannot_take_is_refused_before_the_download(tmp_path, no_download):
    with pytest.raises(OptionError, match="this model's is 40; use --backend cpu"):
        start(tiny.write_model(tmp_path, "llama", head_dim=40))


def test_auto_leaves_such_a_model_to_the_cpu_and_says_why(tmp_path, caplog):
    model = tiny.write_model(tmp_path, "llama", head_dim=288)
    with closing(start(model, backend="auto")) as engine:
        assert engine._runner.backend.description.startswith("cpu")
    assert "runs on the CPU and not on the GPU: a head's width must be" in caplog.text


@pytest.fixture
def discrete(gpu, monkeypatch):
    """A card with memory of its own, whose host pins only 1 MiB more, as under WSL2."""
    monkeypatch.setattr(torch.cuda.get_device_properties(0), "is_integrated", False)
    monkeypatch.setattr(gpu.memory, "pinnable", gpu.memory.pinned + 2**20)


@pytest.mark.emulated
def test_a_host_that_pins_too_little_is_found_before_the_download(
    discrete, tiny_model, no_download, capsys
):
    from leadout.cli.main import main  # a bare checkout has no command line

    with pytest.raises(OptionError, match=r"GiB of pinned memory, but this host pins only 0.00"):
        start(tiny_model(), n_cpu_moe=3)
    assert main(["fit", str(tiny_model()), "--n-cpu-moe", "3"]) == 2
    assert "this host pins only" in capsys.readouterr().err


@pytest.mark.emulated
def test_a_failure_to_pin_does_not_advise_taking_less_of_the_gpu(discrete, tiny_model, monkeypatch):
    monkeypatch.setattr("leadout.backends.cuda.description.pinnable_bytes", lambda wanted: wanted)
    with pytest.raises(LeadoutError, match=r"^the host could not pin .* a higher --gpu-memory"):
        start(tiny_model(), n_cpu_moe=3)


@pytest.mark.parametrize("offloaded_layers", [0, 3])
def test_a_closed_engine_leaves_the_card_as_it_found_it(
    gpu, tiny_model, monkeypatch, offloaded_layers
):
    """Its caller still holds it. Otherwise the next one would plan around what is left."""
    if gpu:
        monkeypatch.setattr(torch.cuda.get_device_properties(0), "is_integrated", False)

    release_gpu_memory()
    held = torch.cuda.memory_reserved
    before, size = held(), 2**24 if gpu else 2**30
    engine = start(tiny_model(), n_cpu_moe=offloaded_layers, kv_cache_memory_bytes=size)
    assert held() > before + size // 2
    engine.close()
    assert held() < before + size // 16
