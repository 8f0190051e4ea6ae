"""Device code. Nothing in here reads a value on the host or adds floats atomically.

Kernels are compiled without contraction into fused multiply-adds, so the same expression rounds
alike in every kernel. Counts that vary between rounds are never specialised on, so a round never
waits for the compiler. An offset that can pass 2**31 starts from an int64.
"""
