"""What `bikesched worker` runs: a supervisor with a node in each child process, or on Windows just a node."""
