"""The start-up self-check: small random blocks, judged by the reference back end."""
