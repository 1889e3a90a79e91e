"""From a user's PyTorch module to a network of stepmark's ops, by way of torch.export."""
