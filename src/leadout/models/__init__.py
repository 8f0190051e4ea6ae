"""Model families as wiring over the back ends' blocks."""
