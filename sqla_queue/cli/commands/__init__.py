"""One module a command. Each exposes a Click command under the name `command`."""
