"""The commands, one module for each feature. `root.MODULES` says which is where."""
