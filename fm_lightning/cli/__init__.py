"""The command line: LightningCLI, run folders and what a run prints."""
