"""torch.distributed on a mesh: setting up process groups and keeping them in step."""
