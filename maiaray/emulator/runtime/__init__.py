"""Partitions, their synchronisation, and the processes that host them."""
