"""Drafters, the planner that chooses among them, and their health."""
