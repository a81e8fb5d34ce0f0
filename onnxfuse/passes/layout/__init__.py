"""Stores feature maps channels-last."""
