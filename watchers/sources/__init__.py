"""Where snapshots come from: etcd, or a relay."""
