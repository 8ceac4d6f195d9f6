"""What procs print: capturing it, storing it, merging equal lines, and showing them with their ranks."""
