"""The pocket model and the quick start that hardens it."""
