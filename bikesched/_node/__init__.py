"""One node, a module per duty."""
