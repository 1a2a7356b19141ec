"""Turns calls into tasks, with all that must travel with them."""
