"""Collectives as chip programs. docs/reference/collectives.md is their manual.

What a collective means, the algorithm that gets there, and the instructions that run it are apart:
meanings.py, recording.py with algorithms/, and schedule.py.
"""

from maiaray.collectives.group import Group
from maiaray.collectives.recording import Collective, Parts, Scratch

__all__ = ["Collective", "Group", "Parts", "Scratch"]
