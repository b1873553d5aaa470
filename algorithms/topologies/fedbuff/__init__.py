"""FedBuff."""
