"""Every use of a private name of SQLAlchemy or another library.

None has a public equivalent. Each has a test in `tests/internals` that fails when it changes.
"""
