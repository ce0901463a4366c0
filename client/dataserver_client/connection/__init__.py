"""Sockets to daemons: finding, starting, reaching and outliving them."""
