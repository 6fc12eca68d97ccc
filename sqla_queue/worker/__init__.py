"""The worker: a few services, each a thread with one loop, around executors for the handlers."""
