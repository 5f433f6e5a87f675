"""Profiles a dataset, and writes that as one HTML page."""
