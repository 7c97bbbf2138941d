"""One node, a module per service."""
