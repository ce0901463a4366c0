"""What the client and the daemon both use. It imports nothing else of ours but the errors."""
