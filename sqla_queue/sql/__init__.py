"""Statement builders on SQLAlchemy expressions: one operation a file, and no I/O."""
