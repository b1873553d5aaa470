"""One module a simulator. Each has `prepare(workload, clients, **settings)`, which returns `play(rounds)`."""
