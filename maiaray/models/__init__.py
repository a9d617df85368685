"""Configs, checkpoints, sharding and the decoder."""
