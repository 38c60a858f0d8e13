"""The mathematics in PyTorch: tensors in, tensors out."""
