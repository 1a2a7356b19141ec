"""Slots: each is one keeper and its queue of attempts."""
