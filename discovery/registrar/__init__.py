"""How a worker gets into etcd and stays there, and how an operator marks it."""
