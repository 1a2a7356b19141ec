"""The live page, the report and the metrics. Only the server needs the extra `sexton[web]`."""
