"""Spreading work over local devices or Slurm, through submitit."""
