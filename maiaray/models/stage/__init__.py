"""What the program of a pipeline stage works with, whatever its layers."""
