"""Two builds of Leadout, side by side."""
