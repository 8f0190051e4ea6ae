"""The paged KV cache: its size, its pages, its prefixes and its tier on disk."""
