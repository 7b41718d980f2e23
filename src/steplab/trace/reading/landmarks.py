"""Byte patterns that locate the events in a trace without parsing it."""

import re

PHASE = b'"ph"'  # every event has this key, and the metadata does not
EVENTS_KEY = re.compile(rb'"traceEvents"\s*+:\s*+\[')
BETWEEN = re.compile(rb'\}[\s,]*+(?=\{\s*+"\w++"\s*+:)')  # two events, or two nested objects
