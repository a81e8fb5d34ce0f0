"""Brings a graph to the plain spelling that the later phases match."""
