"""Jobs, messages and units: data, with no behaviour beyond reading and checking it."""
