"""How frontends make themselves known in etcd, and how a drain is proved by them."""
