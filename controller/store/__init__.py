"""The fleet's store: stored responses, the table of recent prompts, and the archive."""
