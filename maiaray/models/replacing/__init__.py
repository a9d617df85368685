"""Users' kernels and collectives in place of the shipped ones, and their checks."""
