"""Plain PyTorch in FP32, on any device: the specification of the other back ends."""
