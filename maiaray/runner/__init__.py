"""Runs a model's steps on chips: programs, tables, weights and KV."""
