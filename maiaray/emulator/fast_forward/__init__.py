"""Skips the turns of loops that provably repeat. See docs/internals/fast-forward.md."""
