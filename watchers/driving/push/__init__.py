"""`rollbook push`: keeping the workers of an SGLang or a vLLM router equal to the fleet."""
