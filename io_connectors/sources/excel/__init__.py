"""The `excel` source."""
