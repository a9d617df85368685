"""What steps and moves of KV cost: emulated on a grid, kept on disk, and interpolated."""
