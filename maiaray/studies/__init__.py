"""Commands that are made of many runs: sweep, tune, validate and calibrate."""
