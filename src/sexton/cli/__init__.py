"""The command line. It uses only what `sexton.client` offers."""
