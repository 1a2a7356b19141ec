"""Drives the engines, so that each pilot follows its state in the core."""
