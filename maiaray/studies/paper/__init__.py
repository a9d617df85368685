"""The published figures of Maia 200, and the benchmarks that reproduce them."""
