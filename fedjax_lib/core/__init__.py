"""The engine: tasks, data, cohorts, local training, exchanges, rounds and evaluation."""
