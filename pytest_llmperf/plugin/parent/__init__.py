"""The user's own pytest, which starts the workers, replays their reports and writes the files."""
