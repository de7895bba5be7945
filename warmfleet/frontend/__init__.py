"""Prepares a request, submits it, and follows its generation."""
