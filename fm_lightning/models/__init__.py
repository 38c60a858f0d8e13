"""The LightningModules: one base, and a short class for each model."""
