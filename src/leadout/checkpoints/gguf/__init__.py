"""GGUF files, read as if they were a folder: the same config keys and the same tensor names."""
