"""From a name to an engine: resolve it, plan the memory, download, and load."""
