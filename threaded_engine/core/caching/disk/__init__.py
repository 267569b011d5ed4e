"""The prefix cache on disk. What cannot be read or written costs a miss, and nothing else."""
