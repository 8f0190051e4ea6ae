"""Checkpoints in safetensors: a local folder, or a repository of the Hub."""
