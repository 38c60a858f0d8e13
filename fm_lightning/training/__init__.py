"""What a model needs to be trained and stored: its start, its steps, its settings and its logs."""
