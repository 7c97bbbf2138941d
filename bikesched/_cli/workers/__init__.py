"""What `bikesched worker` runs: a node in this process, or a supervisor with a node in each child process."""
