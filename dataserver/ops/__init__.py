"""What happens to a record between its decoder and its slot."""
