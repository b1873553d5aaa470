"""How hooks become a round, and a round an algorithm."""
