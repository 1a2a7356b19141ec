"""Jobs, nodes, pilots and units: data, with no behaviour beyond reading and checking it."""
