"""Runs requests. life.py says what a request does; blocking.py and awaiting.py do its waiting."""
