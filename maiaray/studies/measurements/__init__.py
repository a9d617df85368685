"""Times from real hardware: reading them, emulating them, and the errors."""
