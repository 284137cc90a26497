"""The process that analyses captures, and the job's end of it."""
