"""How a cohort is sampled, and how its replies travel and are combined."""
