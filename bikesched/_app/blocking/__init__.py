"""The blocking face. Each method hands its call to the async one, and waits."""
