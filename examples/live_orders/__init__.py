"""Order updates, pushed to a browser as they commit."""
