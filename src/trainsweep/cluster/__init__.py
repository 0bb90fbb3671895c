"""One grid over the nodes of a Slurm cluster. No torch."""
