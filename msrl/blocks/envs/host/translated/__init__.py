"""Gymnasium environments that the translator has compiled."""
