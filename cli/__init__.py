"""The `rollbook` command: the only code that prints, or configures logging and telemetry."""
