"""The parts of scripts/benchmark.py. Each returns a table."""
