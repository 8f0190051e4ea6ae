"""Benchmarks of any OpenAI-compatible server. They know it only through HTTP."""
