"""How far logits are from exact ones."""
