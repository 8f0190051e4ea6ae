# mypy: ignore-errors
"""Moving experts between the host's pinned memory and the card's, in the queue of work."""

import triton
import triton.language as tl

from leadout.backends.cuda.kernels.numbers import at_address

# The lowest bit of an expert's address says that it is in the host's memory.
ON_HOST = tl.constexpr(1)
BLOCK_WORDS = tl.constexpr(4096)


@triton.jit(do_not_specialize=["words"])
def swap_experts(
    moves,  # [pairs, 4]: two experts, and then their addresses
    addresses,  # of all the experts
    anchor,  # any int32 tensor
    words,  # of one expert
):
    pair, block = moves + 4 * tl.program_id(0), tl.program_id(1)
    first, second = tl.load(pair + 2), tl.load(pair + 3)
    places = block * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)
    inside = places < words // 4 * 4
    here, there = at_address(anchor, first) + places, at_address(anchor, second) + places
    mine, theirs = tl.load(here, inside), tl.load(there, inside)
    tl.store(here, theirs, inside)
    tl.store(there, mine, inside)
    if block == 0:
        tl.store(addresses + tl.load(pair), second)
        tl.store(addresses + tl.load(pair + 1), first)


@triton.jit(do_not_specialize=["words", "first", "end"])
def stage_experts(
    groups,
    staged,  # the same groups with other counts and addresses, which are filled in
    staging,  # int32 [end - first, words]
    words,
    first,
    end,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Brings those of a range of experts to the card that are routed to and are on the host."""
    words = words // 4 * 4  # as it is; now the compiler knows
    for expert in range(first, end):
        address = tl.load(groups.addresses + expert)
        if ((address & ON_HOST) != 0) & (tl.load(groups.counts + expert) > 0):
            source = at_address(staging, address)
            place = staging + (expert - first).to(tl.int64) * words
            for start in range(tl.program_id(0) * BLOCK, words, tl.num_programs(0) * BLOCK):
                places = start + tl.arange(0, BLOCK)
                tl.store(place + places, tl.load(source + places, places < words), places < words)
    if tl.program_id(0) == 0:
        ids = tl.arange(0, EXPERTS)
        within = (ids >= first) & (ids < end)
        addresses = tl.load(groups.addresses + ids, within, 0)
        moved = staging.to(tl.int64) + 4 * (ids - first).to(tl.int64) * words
        moved = tl.where((addresses & ON_HOST) != 0, moved, addresses)
        tl.store(staged.addresses + ids, moved, within)
        tl.store(staged.counts + ids, tl.load(groups.counts + ids, within, 0))
