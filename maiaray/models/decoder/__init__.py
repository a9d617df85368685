"""The blocks put together: what a chip holds of them all, and the loop that runs them."""
