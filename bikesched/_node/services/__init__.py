"""The background services of a node, a module each."""
