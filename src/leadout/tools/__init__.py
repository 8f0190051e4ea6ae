"""The offline tools: benchmarks, the doctor, converters and the trainer."""
