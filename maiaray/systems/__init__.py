"""System descriptions: schema, provenance and overrides."""

from maiaray.systems.files import shipped_names
from maiaray.systems.loader import Overrides, load_system
from maiaray.systems.schema import Parameter, System

__all__ = ["Overrides", "Parameter", "System", "load_system", "shipped_names"]
