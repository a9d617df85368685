"""Partitions as Ray actors, embedded or on a cluster."""
