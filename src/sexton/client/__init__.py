"""What a program holds: a Pool and its Jobs."""
