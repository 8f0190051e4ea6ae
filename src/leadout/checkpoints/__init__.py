"""Files on disk: where they come from, what they hold, and their weight formats."""
