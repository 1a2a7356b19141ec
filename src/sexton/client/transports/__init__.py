"""How a client reaches a controller, and starts one where it is its own."""
