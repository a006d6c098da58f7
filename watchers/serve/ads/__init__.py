"""xDS's aggregated discovery service, in its state-of-the-world form."""
