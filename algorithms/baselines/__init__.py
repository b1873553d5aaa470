"""What federated methods are measured against."""
