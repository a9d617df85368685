"""Explanations of programs that went wrong."""
