"""Requests through replicas: routing, batching, KV blocks and transfers."""
