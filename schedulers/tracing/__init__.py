"""Records what the devices did, and when."""
