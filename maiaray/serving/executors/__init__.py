"""What carries out the engine's steps: emulated costs, or the chips themselves."""
