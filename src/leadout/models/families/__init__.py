"""One file a family: it says which parts a model has, and under which names."""
