"""One chip: memories, control processors, semaphores and engines."""
