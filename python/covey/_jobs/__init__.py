"""Jobs: the parts that must touch Python objects. src/jobs decides everything else."""
