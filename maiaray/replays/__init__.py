"""Other tools' workloads: reading them, and making graphs that chips can replay."""
