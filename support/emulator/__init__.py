"""An emulated GPU, on which the cuda back end runs unchanged.

`ptx` reads what Triton has compiled, and `machine/` executes it warp by warp with every memory
access checked. `tensors`, `allocator`, `stream` and `ordering` stand in for PyTorch's CUDA, and
`gpu` installs them all.

It does not cover the assembler, Hopper's `wgmma`, NCCL or the driver, and says nothing of speed.
"""
