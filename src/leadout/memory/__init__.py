"""How much memory there is, and how much a model needs, from its headers alone."""
