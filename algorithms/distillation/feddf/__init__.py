"""FedDF."""
