"""FedAvg over lossy links."""
