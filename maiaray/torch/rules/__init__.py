"""How each of PyTorch's operators is written with ours. Importing a file enters its rules."""

from maiaray.torch.rules import attention, images, indexing, products, reductions, views

__all__ = ["attention", "images", "indexing", "products", "reductions", "views"]
