"""Requests, batching, KV blocks, pools and planning."""
