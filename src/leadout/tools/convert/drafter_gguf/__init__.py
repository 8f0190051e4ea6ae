"""Writing a DFlash drafter as a GGUF file, and mending the keys of one."""
