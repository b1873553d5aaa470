"""FedHealth."""
