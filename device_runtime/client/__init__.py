"""A device that takes part in a served job: its requests, its state on disk, and the loop that joins them."""
