"""The worker threads and worker processes in which blocking functions run."""
