"""What the client and the daemon both use. Of our other modules, it imports only the errors."""
