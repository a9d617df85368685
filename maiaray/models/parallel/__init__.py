"""How a model is dealt to chips."""
