"""sFedHP."""
