"""The table's kernels for a CUDA GPU."""
