"""A run as a trace in Chrome's JSON format, which Perfetto opens."""
