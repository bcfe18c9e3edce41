"""The command: arguments, and the only printing."""
