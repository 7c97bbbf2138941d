"""Steps that call a function: `job.step`, `job.transaction` and `job.poll`."""
