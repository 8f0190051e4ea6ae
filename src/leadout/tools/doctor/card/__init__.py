"""Checking and timing a GPU with no model: `leadout doctor --gpu`."""
