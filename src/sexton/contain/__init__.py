"""Knows which processes belong to a job, and ends them.

Every keeper imports this, so it starts no threads, and on Linux needs only the standard library.
"""
