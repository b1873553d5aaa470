"""Many rounds as one compiled program."""
