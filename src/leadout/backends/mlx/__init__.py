"""Apple's GPUs, from MLX's own operations. `device`, `formats` and `memory` load without MLX."""
