"""How things travel between processes: an event loop, sockets, frames and large values."""
