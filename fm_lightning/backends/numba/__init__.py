"""The table's lookup and update in Numba, for the CPU. `nn.table` defines what they compute."""
