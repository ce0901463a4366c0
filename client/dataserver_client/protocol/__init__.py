"""What clients and the daemon say to each other, without sockets or clocks."""
