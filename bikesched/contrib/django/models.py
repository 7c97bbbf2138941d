"""No models. Django sends the signals of `migrate` only to apps that have this module."""
