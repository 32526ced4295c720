"""What `llmperf init` finds in a project, and the files that it makes for it."""
