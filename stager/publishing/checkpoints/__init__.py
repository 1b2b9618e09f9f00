"""Checkpoints that are whole or absent: saving, finding and deleting them."""
