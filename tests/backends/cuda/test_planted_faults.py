"""The emulated tests are worth only the faults that the emulator notices."""

import re
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from leadout.backends.coding import Coding
from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.cuda.graphs import GraphRecorder
from leadout.backends.interface import Pick
from leadout.tools.doctor.card.random_laguna import RandomLaguna
from support.emulator.kernel import KernelFaultError
from support.emulator.stream import CudaMisuseError

pytestmark = pytest.mark.emulated

NVFP4 = Coding("nvfp4", 16, torch.float8_e4m3fn)
BARRIER = r"\bbar(rier)?\.sync\s+0;"


def replacing(pattern, replacement):
    def edit(name, ptx):
        edited, count = re.subn(pattern, replacement, ptx)
        assert count, f"{name} has no {pattern}"
        return edited

    return edit


@pytest.fixture
def multiply(cuda, reference, samples):
    """Returns a function that runs a product, and tells whether it is right."""
    matrix, rows = samples.matrix(NVFP4, 128, 1024), samples.normal(3, 1024)
    linear, expected = cuda.tied(matrix)[1], reference.linear(matrix)(rows)
    return lambda: torch.allclose(linear(rows.to(cuda.device)).cpu(), expected, atol=0.02)


def test_a_missing_barrier_in_shared_memory(gpu, multiply):
    assert multiply()
    with gpu.miscompiling(replacing(BARRIER, "")), pytest.raises(KernelFaultError) as raised:
        multiply()
    assert re.search(
        r"in product, at .* from \w+\.py:\d+: .* shared memory races", str(raised.value)
    )


def test_a_missing_barrier_in_global_memory(gpu, cuda):
    """One thread edits a logit that another has copied."""
    logits, edited = torch.zeros(1, 4000, device=cuda.device), torch.tensor([3999]).int().numpy()
    pick = Pick(0, edited=edited, edits=torch.ones(1, 3).numpy())
    assert cuda.pick(logits, [pick])[0].token == 3999

    def edit(name, ptx):
        before, after = ptx.split("st.global", 1)
        return before + "st.global" + re.sub(BARRIER, "", after, count=1)

    with gpu.miscompiling(edit), pytest.raises(KernelFaultError, match="global memory races"):
        cuda.pick(logits, [pick])


def without_ordering(name, ptx):
    return ptx.replace(".acq_rel.", ".relaxed.")


def without_a_barrier_before_arriving(name, ptx):
    if name != "attend":
        return ptx
    arrived = ptx.index("atom.")
    stored = ptx.rindex("st.global", 0, arrived)
    return ptx[:stored] + re.sub(BARRIER, "", ptx[stored:arrived]) + ptx[arrived:]


@pytest.mark.parametrize("edit", [without_ordering, without_a_barrier_before_arriving])
def test_lanes_that_are_merged_before_they_are_visible(gpu, device, tiny_shape, edit):
    model = RandomLaguna(CudaBackend(device, enforce_eager=True), tiny_shape, 400, 16)
    model.round(300, [5] * 16, 0)
    with gpu.miscompiling(edit), pytest.raises(KernelFaultError, match=r"in attend.* races"):
        model.round(300, [5] * 16, 0)


def test_a_copy_that_is_not_waited_for(gpu, multiply):
    with gpu.miscompiling(replacing(r"(cp\.async\.wait_group\s+)[1-9]\d*", r"\g<1>99")):
        assert not multiply()


def test_a_wrong_constant_in_inline_assembly(gpu, multiply):
    with gpu.miscompiling(replacing(r"(fma\.rn\.bf16x2 .*), %r\d+;", r"\1, 0x3F803F80;")):
        assert not multiply()


def test_a_read_out_of_bounds(cuda, samples):
    embed = cuda.embedding(samples.matrix(Coding("bf16"), 10, 64))
    embed(torch.tensor([9], dtype=torch.int32, device=cuda.device), 1.0)
    with pytest.raises(KernelFaultError, match="out of bounds"):
        embed(torch.tensor([128], dtype=torch.int32, device=cuda.device), 1.0)


def test_a_misaligned_address(gpu, multiply):
    shifted = replacing(r"(cp\.async\.cg.*\], \[ %rd\d+ \+ )0", r"\g<1>4")
    with gpu.miscompiling(shifted), pytest.raises(KernelFaultError, match="misaligned"):
        multiply()


def test_a_host_tensor_given_to_a_kernel(cuda):
    with pytest.raises(CudaMisuseError, match="copy_rows is given a tensor of the host"):
        cuda.norm(None)(torch.zeros(1, 64))


def test_tensors_of_both_devices_in_one_operation(cuda):
    with pytest.raises(CudaMisuseError, match="tensors of the host and of the device"):
        torch.zeros(2, device=cuda.device) + torch.zeros(2)


def test_a_download_holds_nothing_until_it_is_waited_for(cuda):
    host = torch.ones(2, device=cuda.device).to("cpu", non_blocking=True)
    assert host.isnan().all()
    torch.cuda.synchronize()
    assert host.tolist() == [1, 1]


def test_a_buffer_that_is_reused_during_its_upload(cuda):
    host = torch.zeros(2, pin_memory=True)
    host.to(cuda.device, non_blocking=True)
    host += 1
    with pytest.raises(CudaMisuseError, match="while it was being uploaded"):
        torch.cuda.synchronize()


def test_a_wait_inside_a_graph(device):
    with pytest.raises(CudaMisuseError, match="waits while a graph is being captured"):
        GraphRecorder(device)(torch.zeros(1, device=device.place).item)


def test_a_graph_that_outlives_its_input(cuda, device):
    replay = GraphRecorder(device)(partial(cuda.norm(None), torch.zeros(1, 64, device=cuda.device)))
    with pytest.raises(CudaMisuseError, match="a tensor that has been freed"):
        replay()
