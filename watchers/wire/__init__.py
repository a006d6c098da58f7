"""`rollbook.v1` on the wire. Both the service and the relay's client convert here."""

SERVICE = "rollbook.v1.Discovery"
