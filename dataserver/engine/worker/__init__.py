"""What runs in a worker process, and what the daemon and a worker say to each other."""
