"""Keeping the tables small: history's partitions and expired rows, and the live table's bloat."""
