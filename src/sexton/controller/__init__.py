"""The core's connections to the world: clients, agents and time."""
