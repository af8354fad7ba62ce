"""Benchmarks of throughput, peak memory and startup time on this machine."""
