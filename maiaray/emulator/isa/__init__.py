"""Programs as data: instructions, expressions and vector programs."""
