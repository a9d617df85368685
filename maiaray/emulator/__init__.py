"""The chips and the fabric, and the processes that they run in."""
