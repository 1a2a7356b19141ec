"""Answers what clients ask, one module for each subject."""
