"""Shows a plan to users: as data, as a DAG, as text and as DOT."""
