"""How a client trains: its batches, its loss and its optimiser."""
