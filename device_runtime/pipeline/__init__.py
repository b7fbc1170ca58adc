"""One task on one device: filters, executor and the gate."""
