"""Sockets, connections and the daemon's life cycle."""
