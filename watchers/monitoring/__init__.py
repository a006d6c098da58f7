"""What a fleet tells its operators: alarms and gauges."""
