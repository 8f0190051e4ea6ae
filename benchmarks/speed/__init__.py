"""Speed on the CPU."""
