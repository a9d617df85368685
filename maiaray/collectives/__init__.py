"""Collectives as chip programs."""
