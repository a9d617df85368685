"""The Arrow tables that a run leaves."""
