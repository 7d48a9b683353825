"""Gymnasium's spaces, observations and masks as the arrays that networks take."""
