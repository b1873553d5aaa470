"""FedProto."""
