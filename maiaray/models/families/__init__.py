"""Each model family, the presets, and users' families."""
