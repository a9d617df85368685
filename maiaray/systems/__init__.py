"""System descriptions: schema, provenance and overrides."""
