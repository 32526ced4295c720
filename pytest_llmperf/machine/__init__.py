"""The machine under the measurement: its identity, its health and its packages."""
