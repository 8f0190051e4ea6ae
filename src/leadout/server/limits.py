"""Bounds on what one request may hold. Each is far above what coding agents send."""

MAX_BODY_BYTES = 16 * 2**20
# They part JSON's values, and parsing holds up every stream. No prompt that fits has as many.
MAX_COMMAS = 2**21
MAX_MESSAGES = 20_000
MAX_TOOLS = 2048
# For one tool's definition, or one output format.
MAX_SCHEMA_BYTES = 512 * 2**10
MAX_RESPONSE_FIELDS = 256
# `n` times the number of prompts.
MAX_CHOICES = 128
# Prompt tokens of all choices, each with its rivals. Laguna's whole context fits with one rival.
MAX_PROMPT_LOGPROBS = 2**19
