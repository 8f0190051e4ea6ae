"""The ways in which models write tool calls: one module for each."""
