"""What everything else is written with: records, trees, keys, loops and checks."""
