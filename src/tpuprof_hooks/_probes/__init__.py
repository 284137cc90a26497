"""Observes the job. Each fact has one probe, which writes it to the event log."""
