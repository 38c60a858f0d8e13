"""From raw columns to table indices."""
