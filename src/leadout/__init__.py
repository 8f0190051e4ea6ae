"""Leadout: an inference server for quantised mixture-of-experts models."""
