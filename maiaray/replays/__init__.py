"""Other tools' workloads: reading them, and making scripts that chips can play."""
