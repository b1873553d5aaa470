"""Where clients run and where their data lies: devices, chunks, shards and the host."""
