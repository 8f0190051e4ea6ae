"""Models that are larger than the memory."""
