"""What a job holds in memory, term by term. benchmarks/traced_memory.py checks it against the real engine."""
