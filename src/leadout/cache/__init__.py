"""The paged KV cache: its size, its pages and its prefixes."""
