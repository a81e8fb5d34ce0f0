"""Recognise group and instance norms."""
