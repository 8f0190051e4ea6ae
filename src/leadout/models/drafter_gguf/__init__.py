"""DFlash drafters as GGUF files: the keys that they need, and mending and writing them."""
