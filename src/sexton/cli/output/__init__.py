"""What the command line writes to a terminal."""
