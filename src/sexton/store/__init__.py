"""Files: the state directory, and the values that are too large for a message."""
