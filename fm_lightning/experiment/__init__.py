"""The recipe around a Trainer: `fit`, run folders, callbacks, TensorBoard and tuning."""
