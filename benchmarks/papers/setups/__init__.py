"""The data splits, models and baselines of papers that the library itself has no use for."""
