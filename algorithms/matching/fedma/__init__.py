"""FedMA."""
