"""The parts of perf/run.py. Each has steps, which it hands to the lab."""
