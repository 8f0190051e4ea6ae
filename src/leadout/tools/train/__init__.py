"""Training DFlash drafters on a model's own replies."""
