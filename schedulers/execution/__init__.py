"""Runs requests, for blocking and async callers."""
