"""The signed `.edge` file that carries a job's programs, config and starting weights."""
