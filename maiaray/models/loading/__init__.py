"""A model's files: its config, checkpoint and tokenizer, from a folder or the hub."""
