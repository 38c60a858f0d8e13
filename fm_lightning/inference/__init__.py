"""Putting a checkpoint to work, with no Trainer and no training data."""
