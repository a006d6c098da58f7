"""A fleet as xDS resources, for Envoy and for gRPC's `xds:///` clients. It does no I/O."""
