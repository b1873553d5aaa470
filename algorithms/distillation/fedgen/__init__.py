"""FedGen."""
