"""Make compiled models work in other libraries."""
