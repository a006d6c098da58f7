apiVersion: v2
name: rollbook
description: rollbook's server, and an example engine with its sidecar, on an etcd that you have
version: 0.1.0
appVersion: 0.1.0
# For sidecar containers, and for a preStop hook that sleeps.
kubeVersion: ">=1.30.0-0"
