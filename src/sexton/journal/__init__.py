"""The controller's database. It takes and returns records, and knows nothing of the core."""
