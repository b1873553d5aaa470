"""Readers of users' own data. Those that need pyarrow or Pillow are imported on first use."""
