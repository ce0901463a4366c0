"""The code that runs in a worker process, and the messages between it and the daemon."""
