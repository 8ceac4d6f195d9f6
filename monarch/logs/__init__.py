"""What procs print: merging equal lines, and showing them with their ranks."""
