"""The controller's end of each kind of connection."""
