"""The user's own pytest, which starts the children, replays their reports and writes the files."""
