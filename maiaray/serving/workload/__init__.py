"""Requests, made up or from a log."""
