"""How far results can be trusted: measurements, fits to them, and the spread of assumptions."""
