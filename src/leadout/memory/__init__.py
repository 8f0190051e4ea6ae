"""How much memory there is, and how much of it the cache may take."""
