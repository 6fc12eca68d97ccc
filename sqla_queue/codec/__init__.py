"""Turning Python values into what PostgreSQL stores, and back."""
