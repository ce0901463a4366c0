"""Finds, starts and connects to daemons, and reconnects when one is lost."""
