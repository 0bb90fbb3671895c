pytest_plugins = ["trainsweep.run.plugin"]
