"""Renders many clips: it reads their sheet, deals them to workers, and keeps the folder that they go to."""
