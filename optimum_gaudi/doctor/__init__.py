"""What `gaudi-doctor` does. runner.py and report.py import no torch, so that they can tell when it is broken."""
