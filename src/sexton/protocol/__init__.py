"""The messages between our processes, apart from those of keepers and workers."""
