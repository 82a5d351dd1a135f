"""Measuring and checking a checkpoint, and showing a report as text, HTML or Markdown."""
