"""The rules that say when a recurring job is due."""
