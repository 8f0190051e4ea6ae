"""The operations that models are wired from, and their implementations."""
