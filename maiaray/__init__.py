"""An emulator of Maia accelerators."""
