"""The feed-forward half of a layer: routed experts beside an MLP that every row takes."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from leadout.backends.cuda.device import Device
from leadout.backends.cuda.kernels.rows import route
from leadout.backends.cuda.products import Groups, Product, Projections, expert_block, multiply
from leadout.backends.cuda.residual import PartialSums, Residual
from leadout.backends.cuda.staging import Staging
from leadout.backends.cuda.tiers import Home
from leadout.backends.cuda.weights import Packed, pack
from leadout.backends.interface import Experts, Mlp, Norm
from leadout.errors import CheckpointError


class FeedForward(Residual):
    def __init__(
        self,
        device: Device,
        run: int,
        norm: Norm | None,
        experts: Experts | None,
        shared: Mlp | None,
        output_scale: float,
        home: Home,
    ) -> None:
        super().__init__(device, norm)
        self._shared = _Shared(device, run, shared) if shared else None
        self._routed = _Routed(device, run, experts, home) if experts else None
        self._output_scale = output_scale
        self.counts = self._routed.counts if self._routed else None

    def update(self, normed: Tensor, spans: Tensor) -> PartialSums:
        """The shared MLP's products ride along with the experts'."""
        update, mlps = PartialSums(scale=self._output_scale), []
        if self._routed:
            weights, shared_weights, gated, down = self._routed.route(normed)
            update = update._replace(
                routed=down.out, route_weights=weights, sum_weights=shared_weights
            )
            if (staging := self._routed.home.staging) and len(normed) > self.device.card.few_rows:
                self._routed.multiply_staged(staging, gated, down)
            else:
                mlps.append((gated, down))
        if self._shared:
            sums, gated, down = self._shared.prepare(normed)
            update = update._replace(sums=sums)
            mlps.append((gated, down))
        for products in zip(*mlps, strict=True):
            multiply(self.device, products)
        return update


class _Shared:
    def __init__(self, device: Device, run: int, mlp: Mlp) -> None:
        self._device = device
        self._gate, self._up = (pack(matrix, device.place, run) for matrix in (mlp.gate, mlp.up))
        _check_input_scales(self._gate, self._up)
        self._down = Projections.bind(device, [mlp.down], run)

    def prepare(self, normed: Tensor) -> tuple[Tensor, Product, Product]:
        """Its sums, and the two products that will fill them."""
        inner = self._device.empty(len(normed), self._gate.width, dtype=torch.bfloat16)
        sums, [down] = self._down.prepare(inner)
        return sums, Product(normed, self._gate, inner, self._up), down


class _Routed:
    def __init__(self, device: Device, run: int, experts: Experts, home: Home) -> None:
        count, bias = experts.router.shape[0], experts.selection_bias
        self._device = device
        self._routing = experts.routing
        self._gates_shared = experts.shared_gate is not None
        routers = filter(None, (experts.router, experts.shared_gate))
        self._router = Projections.bind(device, list(routers), run)
        self._bias = device.floats(torch.zeros(count) if bias is None else bias)
        self.counts = device.empty(expert_block(count), dtype=torch.int32)
        self.home = home  # it owns the memory that the experts move through
        self._stacks: list[Packed] = []
        self._experts = home.house(count, self._records(run, experts.mlps, count))
        self._gate, self._up, self._down = self._stacks
        _check_input_scales(self._gate, self._up)

    def _records(self, run: int, mlps: Iterable[Mlp], count: int) -> Iterator[Tensor]:
        """Each expert's bytes. What it has besides goes to the stacks."""
        for index, mlp in zip(range(count), mlps, strict=True):
            matrices = [
                pack(each, self._device.place, run) for each in (mlp.gate, mlp.up, mlp.down)
            ]
            if not self._stacks:
                sizes = (sum(map(len, matrix.parts)) for matrix in matrices[:-1])
                starts = zip(matrices, itertools.accumulate(sizes, initial=0), strict=True)
                self._stacks = [matrix.repeated(count, start) for matrix, start in starts]
            for stack, matrix in zip(self._stacks, matrices, strict=True):
                _check_input_scales(stack, matrix)
                if matrix.coding != stack.coding:
                    raise CheckpointError(
                        f"expert {index} of a layer is stored in another format than expert 0, "
                        "and the cuda back end needs one; use --backend reference"
                    )
                stack.put(index, matrix)
            yield torch.cat([part for matrix in matrices for part in matrix.parts])

    def route(self, normed: Tensor) -> tuple[Tensor, Tensor | None, Product, Product]:
        """The weights of the choices and of the shared MLP, and the choices' two products."""
        device, routing, rows, experts = self._device, self._routing, len(normed), len(self._bias)
        choices, logits = rows * routing.top_k, self._router(normed)
        groups = Groups(
            self.counts,
            device.empty(experts, rows, dtype=torch.int32),
            device.empty(choices, dtype=torch.int32),
            device.empty(choices),
            self._experts.addresses,
        )
        shared_weights = device.empty(rows) if self._gates_shared else None
        device.launch(
            route,
            (rows,),
            *(logits, len(logits), logits.stride(0), logits.stride(1), self._bias),
            *(self._router.columns[1], shared_weights),
            *(device.live_rows, groups, device.expert_counter, self._experts.routed_rows),
            *(rows, experts, routing.top_k),
            *(float(routing.softcap), float(routing.scale), routing.score == "sigmoid"),
            *(routing.normalize, len(self.counts)),
            warps=1,
        )
        inner = device.empty(choices, self._gate.width, dtype=torch.bfloat16)
        results = device.empty(choices, self._down.width, dtype=torch.bfloat16)
        return (
            groups.weights,
            shared_weights,
            Product(normed, self._gate, inner, self._up, groups),
            Product(inner, self._down, results, groups=groups),
        )

    def multiply_staged(self, staging: Staging, gated: Product, down: Product) -> None:
        assert gated.groups
        for groups in staging.batches(gated.groups, self._experts.nbytes):
            for each in (gated, down):
                multiply(self._device, [each._replace(groups=groups)])


def _check_input_scales(first: Packed, second: Packed) -> None:
    if first.coding.w4a4 != second.coding.w4a4:
        raise CheckpointError(
            "only some matrices of an MLP or of a layer's experts have an input scale; "
            "leave out --activation-precision nvfp4"
        )
