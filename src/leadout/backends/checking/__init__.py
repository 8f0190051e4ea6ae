"""Small random blocks, and judging them by the reference: what the self-checks share."""
