"""Time, event order and shared resources."""
