pytest_plugins = ["trainsweep.measure.plugin"]
