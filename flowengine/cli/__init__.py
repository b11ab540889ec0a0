"""The `flowengine` command."""
