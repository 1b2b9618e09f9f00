"""Turns work into paced requests: the pacer, the one retry loop, the scheduler, workers."""
