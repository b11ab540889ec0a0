"""Turns a placed graph into programs and memory layouts, and those into plans for given sizes."""
