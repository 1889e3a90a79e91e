"""Write a model once; train, compare, time and export it under PyTorch and MindSpore."""

__version__ = "0.1.0"
