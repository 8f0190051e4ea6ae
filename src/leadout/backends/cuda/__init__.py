"""Triton kernels for NVIDIA GPUs. Under TRITON_INTERPRET=1 they run on the CPU."""
