"""Latency, throughput, energy and cost."""
