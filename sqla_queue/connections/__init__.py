"""Engines and connections of the library's own, made the way the application makes its own."""
