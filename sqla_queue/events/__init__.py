"""Live events on channels, durable topics with consumer groups, and relays to brokers."""
