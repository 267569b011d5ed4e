"""The single-threaded engine: it schedules, runs and finishes steps. No locks and no tensors."""
