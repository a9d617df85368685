"""Answers drawn from what a run recorded."""
