"""What a fleet tells its operators: alarms and gauges."""

from . import gauges as gauges
