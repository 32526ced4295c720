"""The frozen types that the other layers pass around, and the errors."""
