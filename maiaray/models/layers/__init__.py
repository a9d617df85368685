"""The blocks that every family's programs are made of."""
