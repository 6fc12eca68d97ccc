"""The commands. `root.COMMANDS` lists them."""
