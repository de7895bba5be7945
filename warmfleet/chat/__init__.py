"""Handles what is particular to chats: templates, formats, and reading and enforcing an answer."""
