"""The commands that look and measure: ls, cat, inspect, bench, demo and doctor."""
