"""What the tests and benchmarks run on: real servers on loopback, and ways to break them."""
