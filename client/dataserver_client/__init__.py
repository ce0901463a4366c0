"""The trainer side of dataserver."""
