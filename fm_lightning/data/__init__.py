"""Reading, splitting and batching: the DataModules."""
