"""A file for each kind of block, with its tensors, its share on a chip and its program."""
