"""Tools for testing an application that uses sqla_queue."""
