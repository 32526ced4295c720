"""Fresh processes, seen from their parent: rounds of them, what they say, and how they end."""
