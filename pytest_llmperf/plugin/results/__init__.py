"""The objects that a test gets back. Their names and methods are promised."""
