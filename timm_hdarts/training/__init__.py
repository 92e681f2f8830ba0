"""The resumable trainer, and the classification task that runs on it."""
