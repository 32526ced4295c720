"""The file formats, and the folders that hold them."""
