"""The round loop, its scheduler and its caches."""
