"""The `fuseval` command."""
