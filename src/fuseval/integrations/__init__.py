"""Bridges to optional packages. Import the module that you need."""
