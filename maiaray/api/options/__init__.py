"""Each option, declared once. Only `conversions` imports the emulator, so `--help` is quick."""
