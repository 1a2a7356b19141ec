"""What a job is given so that its `mpirun` and `srun` keep to its grant."""
