"""Learning to rank a catalogue from events that have no label."""
