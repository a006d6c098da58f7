"""`rollbook`, with an event log that is soon full, so that filling it doesn't look like a leak."""

import runpy
from functools import partialmethod

from rollbook.watchers.monitoring.event_log import EventLog

EventLog.__init__ = partialmethod(EventLog.__init__, most=500)
runpy.run_module("rollbook.cli", run_name="__main__")
