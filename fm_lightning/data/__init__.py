"""What all data sets share: reading, splitting, caching and batching."""
