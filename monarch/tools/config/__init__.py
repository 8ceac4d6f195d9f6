"""What to bring to the hosts of a job."""
