"""Connects the core to clients, agents, engines, the journal and the clock."""
