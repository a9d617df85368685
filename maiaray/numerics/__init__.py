"""Number formats and their rounding."""
