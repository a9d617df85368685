"""Plays a workload whose nodes start whenever they are free to."""
