"""Turns stored bytes into arrays and images."""
