"""Request logs, in the formats that are published and as people save them."""
