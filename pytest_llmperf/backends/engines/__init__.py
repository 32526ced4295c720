"""One file or folder for each engine. Importing one imports its engine, so only the registry does."""
