"""What surrounds a command's run: its hosts, trace, progress and repeats."""
