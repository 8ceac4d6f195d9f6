"""Having other people's programs start workers: ssh, Slurm and TorchX."""
