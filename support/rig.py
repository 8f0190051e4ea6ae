"""A model on a back end with no engine around it: each slot owns fixed, shuffled pages.

Benchmarks and tests both use it, to reach logits and single forward passes.
"""

import importlib.util
from dataclasses import replace

import torch

from leadout.backends.batch import BatchBuffer, Segment
from leadout.backends.cpu import memory as cpu_memory
from leadout.backends.interface import Span
from leadout.backends.offload import ExpertSource, Offload
from leadout.backends.paging import PAGE_TOKENS, STATE, PagedCache
from leadout.backends.reference.backend import ReferenceBackend
from leadout.backends.select import create_backend
from leadout.checkpoints.locate import locate
from leadout.loader.weights import expert_bytes
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder
from leadout.models.describe import describe_drafter, describe_model
from leadout.models.dflash import DFlash
from leadout.models.features import Features
from leadout.models.precision import Conversion

try:
    from leadout.backends.cpu.backend import CpuBackend, supported_kernels
except ImportError:  # a bare checkout, which can still test a GPU
    KERNELS = []
else:
    KERNELS = supported_kernels()
MLX = ["mlx"] if importlib.util.find_spec("mlx") else []
BACKENDS = ["reference", *KERNELS, *MLX]
FP8 = torch.float8_e4m3fn


def make_backend(name, threads=2):
    if name == "cuda":
        return create_backend(name)
    if name.startswith("mlx"):
        from support.mlx_backend import TorchFacing

        return TorchFacing(in_bf16=name == "mlx-bf16")
    return (
        ReferenceBackend(torch.device("cpu")) if name == "reference" else CpuBackend(threads, name)
    )


def make_binder(backend, layers, cache_dtype, length, slots=1, **options):
    per_slot = -(-length // PAGE_TOKENS)
    order = torch.randperm(slots * per_slot, generator=torch.Generator().manual_seed(0))
    table = order.view(slots, per_slot).to(backend.device, torch.int32)
    cache = PagedCache(page_table=table, pages=table.numel(), dtype=cache_dtype)
    caches = {layer.mixer.cache_group: cache for layer in layers}
    if STATE in caches:
        caches[STATE] = replace(cache, page_table=torch.zeros_like(table), pages=2, draft_rows=15)
    return Binder(backend=backend, caches=caches, **options)


class Rig:
    def __init__(
        self,
        model,
        backend="reference",
        *,
        cache_dtype=torch.bfloat16,
        conversion=None,
        drafter=None,
        drafter_conversion=None,
        threads=2,
        length=256,
        slots=3,
        offload=None,
    ):
        """`offload` is the share of the experts in the fast tier, and a folder for the rest."""
        self.layout = describe_model(locate(str(model)))
        draft = drafter and describe_drafter(locate(str(drafter)), self.layout)
        layers = [*self.layout.layers, *(draft.layers if draft else ())]
        binder = make_binder(
            make_backend(backend, threads),
            layers,
            cache_dtype,
            length,
            slots,
            conversion=conversion or Conversion(),
        )
        self.backend, self.caches = binder.backend, binder.caches
        tiers = offload and binder.offload(self.layout, self._offload(binder, model, *offload))
        features = draft and Features(draft, binder, slots * length)
        self.decoder = Decoder(self.layout, binder, features.taps if draft else ())
        binder = replace(binder, conversion=drafter_conversion or Conversion())
        self.drafter = draft and DFlash(draft, binder, self.decoder, features)
        self.buffer = BatchBuffer(slots * length, binder.backend.device)
        self.tiers = tiers

    def _offload(self, binder, model, share, folder):
        mlps = [mlp for layer in self.layout.layers if layer.experts for mlp in layer.experts.mlps]
        total = sum(expert_bytes(mlp, binder.conversion, cpu_memory) for mlp in mlps)
        fast, read = int(share * total), binder.expert_reader(self.layout)
        source = ExpertSource(folder=folder, checkpoint=model, identity="", read=read)
        return Offload(experts=len(mlps), total_bytes=total, fast_bytes=fast, source=source)

    def round(self, *segments):
        batch = self.buffer.fill(segments)
        logits = self.decoder(batch)
        if self.drafter:
            self.drafter.context.follow(batch)
            self.drafter.context.settle([Span(*span) for span in batch.spans.tolist()])
        return None if logits is None else logits.to("cpu", copy=True)

    def logits(self, tokens, chunk=None, *, slot=0, start=0):
        chunk = chunk or len(tokens)
        parts = [(start + i, tokens[i : i + chunk]) for i in range(0, len(tokens), chunk)]
        return torch.cat([self.round(Segment(slot, at, part, len(part))) for at, part in parts])

    def draft(self, anchor, position, depth):
        block = [anchor] + [self.drafter.mask_token] * depth
        logits = self.drafter(self.buffer.fill([Segment(0, position, block, depth)]))
        return logits.to("cpu", copy=True)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def worst_error(found, expected):
    """Of any row. With a NaN it is NaN, which is below no tolerance."""
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


def mean_kl(logits, reference):
    ours, theirs = logits.log_softmax(-1), reference.log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())
