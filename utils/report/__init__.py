"""What a run tells: metrics, log lines, results.json, tables and plots."""
