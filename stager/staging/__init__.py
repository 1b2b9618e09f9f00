"""A destination folder: what is in it, how files land there, and how a run resumes."""
