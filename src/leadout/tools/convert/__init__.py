"""Writing quantised checkpoints, and comparing two checkpoints."""
