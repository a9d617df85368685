"""From a command's options to the objects that the layers below take."""
