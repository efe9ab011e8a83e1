"""Data sets, their split into tasks, and the way from files to batches."""
