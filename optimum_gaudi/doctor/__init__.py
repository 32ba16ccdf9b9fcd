"""What `gaudi-doctor` does. The runner and the report import no torch, so that they can tell when it is broken."""
