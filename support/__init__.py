"""What the tests and the benchmarks share: tiny models, judges, mocks and a GPU emulator."""
