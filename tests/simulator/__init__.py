"""A deterministic simulator: the real controller and agent sessions in a fake, hostile world."""
