"""Conversations in; reasoning, content and tool calls out."""
