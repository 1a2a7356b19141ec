"""Runs Python calls. This is the only place, commands apart, where users' code runs."""
