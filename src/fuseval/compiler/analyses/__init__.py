"""What can be shown about a graph."""
