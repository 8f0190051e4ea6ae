"""Leadout's server against llama-server programs, on the same GGUF file."""
