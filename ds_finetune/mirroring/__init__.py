"""A copy of the run folder somewhere that outlives the machine."""
